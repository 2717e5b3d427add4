import dataclasses
import json
import math
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalcallbacks.errors import SetupError
from evalcallbacks.reports.store import open_run
from evalcallbacks.schema import Metric, Record, Result
from evalcallbacks.store.run_store import RunStore
from evalcallbacks.store.serialization import read_document, write_document
from tests.support.stored_runs import INJECTION_TEXT, build_failed_result, build_result, write_run

any_text = st.text(st.characters(exclude_categories=()), max_size=6)
json_like_data = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | any_text,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=8,
)


def get_steps(records):
    return [record.step for record in records]


def test_a_record_round_trips(tmp_path):
    task_result = build_result(
        [1, 0, 1],
        types=[INJECTION_TEXT],
        completion=INJECTION_TEXT,
        truncated=2,
        cut_off=0.5,
        details={"a": 1},
        warnings=["w"],
    )
    record = Record(7, task_result, tokens=9, learning_rate=0.1)
    RunStore(tmp_path).write(record)
    assert RunStore(tmp_path).records() == [record]


@given(value=json_like_data)
def test_json_like_data_round_trips_through_strict_json(tmp_path_factory, value):
    path = tmp_path_factory.getbasetemp() / "any.json"
    write_document(path, {"header": value}, [{"cell": 1}, {"cell": value}])
    json.loads(path.read_text("utf-8"), parse_constant=pytest.fail)
    document = read_document(path)
    assert repr([document["header"], document["data"][1]["cell"]]) == repr([value, value])


def test_numpy_values_become_python_values(tmp_path):
    rows = [
        {"a": np.float32(0.5), "b": np.bool_(True), "c": np.arange(4)[::2]},
        {"a": np.float32("nan"), "b": np.int8(3)},
    ]
    write_document(tmp_path / "f.json", {"where": Path("x")}, rows)
    document = read_document(tmp_path / "f.json")
    assert repr(document["data"]) == "[{'a': 0.5, 'b': True, 'c': [0, 2]}, {'a': nan, 'b': 3}]"
    assert document["where"] == "x"


def test_pandas_opens_a_file_in_one_call(tmp_path):
    task_result = build_result([1, math.nan, 0], completion=INJECTION_TEXT)
    task_result.items[2]["late"] = "only here"
    path = RunStore(tmp_path).write(Record(5, task_result))
    table = pd.read_json(path, orient="table")
    np.testing.assert_array_equal(table["accuracy"], [1, math.nan, 0])
    assert list(table["type"]) == ["odd", "even", "odd"]
    assert table["late"][2] == "only here"
    assert pd.read_json(path.with_name("questions.json"), orient="table")["prompt"][1] == "question 1"
    assert pd.read_json(RunStore(tmp_path).write(Record(6, build_failed_result())), orient="table").empty


def test_questions_are_stored_once_even_if_the_first_result_failed(tmp_path):
    store = write_run(
        tmp_path,
        [(0, build_failed_result()), (1, build_result([1])), (2, build_result([0])), (3, build_failed_result())],
    )
    assert sum("question 0" in path.read_text() for path in tmp_path.rglob("*.json")) == 1
    assert get_steps(store.records()) == [0, 1, 2, 3]
    assert store.records()[2].result.questions == build_result([1]).questions


@pytest.mark.parametrize("name", ["../../out", "/abs", "..", "CON", "a\\b:c", "é" * 300, INJECTION_TEXT, ""])
def test_no_task_name_escapes_the_run_directory(tmp_path, name):
    path = RunStore(tmp_path).write(Record(0, build_result([1], task=name)))
    assert path.resolve().parents[1] == tmp_path / "results"
    assert list(RunStore(tmp_path).series()) == [name]


def test_names_that_differ_in_case_or_punctuation_get_different_directories(tmp_path):
    paths = [RunStore(tmp_path).write(Record(0, build_result([1], task=name))) for name in ["a b", "A b", "a/b"]]
    assert len({str(path).casefold() for path in paths}) == 3


def test_a_changed_fingerprint_starts_a_new_curve(tmp_path):
    old = build_result([1])
    new = build_result([0], fingerprint="v2")
    store = write_run(tmp_path, [(0, old), (10, old), (10, new)])
    assert [record.result for record in store.records("quiz")] == [new]
    assert [series.steps for series in store.list_series()] == [[0, 10], [10]]


def test_archiving_moves_later_results_and_deletes_none(tmp_path):
    store = write_run(tmp_path, [(step, build_result([1])) for step in (0, 10, 20)])
    for _ in range(2):
        store.archive_results_after(10)
        assert get_steps(store.records()) == [0, 10]
        store.write(Record(20, build_result([0])))
    assert len(list((store.folder / "set-aside").rglob("step-*"))) == 2
    assert open_run(tmp_path).records()[-1].result.metrics["accuracy"].value == 0


def test_an_interrupted_write_keeps_the_old_file(tmp_path, monkeypatch):
    store = write_run(tmp_path, [(0, build_result([1]))])

    def write_partially(path, content):
        path.write_text("{")
        raise OSError("No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_partially)
    with pytest.raises(OSError, match="No space"):
        store.write(Record(0, build_result([0])))
    assert [record.result for record in store.records()] == [build_result([1])]
    assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda text: text[:50], "cannot parse"),
        (lambda text: "[]", "cannot parse"),
        (lambda text: text.replace('"by_type"', '"other"'), "cannot parse"),
        (lambda text: text.replace('"version":1', '"version":2'), "format version 2.*Upgrade"),
    ],
)
def test_the_error_for_a_corrupt_or_newer_file_has_its_path(tmp_path, modify, message):
    path = RunStore(tmp_path).write(Record(3, build_result([1])))
    path.write_text(modify(path.read_text()))
    with pytest.raises(SetupError, match=f"step-00000003.json: .*{message}"):
        RunStore(tmp_path).records()


def test_stored_keys_are_stable(tmp_path):
    document = json.loads(RunStore(tmp_path).write(Record(3, build_result([1]))).read_text())
    assert " ".join(document) == (
        "format version step tokens learning_rate time task fingerprint truncated cut_off seconds details warnings "
        "error max_length definitions metrics by_type schema data exact"
    )
    assert " ".join(document["definitions"][0]) == "name higher_is_better chance bounds weight geometric max_missing"
    assert " ".join(document["metrics"]["accuracy"]) == "value low high"


def test_every_field_is_stored(tmp_path):
    """Fails if a field is added to `Metric` or `Result` but not to its key table."""
    document = json.loads(RunStore(tmp_path).write(Record(3, build_result([1]))).read_text())
    assert len(document["definitions"][0]) == len(dataclasses.fields(Metric))
    assert {field.name for field in dataclasses.fields(Result)} - set(document) == {"items", "questions"}


def test_run_metadata_is_merged(tmp_path):
    RunStore(tmp_path).update_run_metadata({"last_step": 5, "stop_reason": None})
    RunStore(tmp_path).update_run_metadata({"stop_reason": "flat"})
    assert RunStore(tmp_path).read_run_metadata() == {"last_step": 5, "stop_reason": "flat"}


def test_open_run_rejects_a_directory_with_two_runs_and_lists_them(tmp_path):
    stores = [write_run(tmp_path / name, [(0, build_result([1]))]) for name in "ab"]
    with pytest.raises(SetupError, match=r"(?s)holds 2 runs.*id-a.*id-b"):
        open_run(tmp_path)
    assert open_run(stores[1].folder).folder == open_run(tmp_path / "b").folder == stores[1].folder


def test_open_run_selects_the_latest_copy_of_a_resumed_run(tmp_path):
    first = write_run(tmp_path / "version_9", [(0, build_result([1]))])
    for path in first.folder.rglob("*.json"):
        os.utime(path, (0, 0))
    shutil.copytree(first.folder, first.folder.with_name(".copy-in-progress"))
    copy = RunStore(shutil.copytree(first.folder, tmp_path / "version_10" / "evaluations" / first.folder.name))
    copy.write(dataclasses.replace(first.records()[0], step=5))
    assert get_steps(open_run(tmp_path).records()) == [0, 5]


def test_open_run_rejects_a_directory_without_results(tmp_path):
    (foreign := tmp_path / "results" / "mmlu").mkdir(parents=True)
    (foreign / "step-100.json").write_text("{}")
    with pytest.raises(SetupError, match="no stored results"):
        open_run(tmp_path)
    with pytest.raises(SetupError, match="no such directory"):
        open_run(tmp_path / "typo")
