import copy

import numpy as np
import pandas as pd
import pytest

from evalcallbacks.data.items import load_choice_items, load_items, load_probe_items
from evalcallbacks.errors import SetupError

ITEM = {"context": "Is it?", "choices": ["no", "yes", "007"], "answer": 2}


def write_file(tmp_path, name, text):
    (tmp_path / name).write_text(text, encoding="utf-8")
    return tmp_path / name


def get_choice_fields(item):
    return {field: item[field] for field in ITEM}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("q.csv", "Question,A,B,C,D,Answer\nIs it?,no,yes,007,,c\n"),
        ("q.csv", "context;Choice 1;Choice 2;Choice 3;answer\n Is it?;no ;yes;007;007\n"),
        ("q.tsv", "answer\tchoice_c\tchoice_b\tchoice_a\tcontext\n2\t007\tyes\tno\tIs it?\n"),
        ("q.csv", "context,choices,answer\nIs it?,no | yes | 007,(C)\n"),
        ("q.csv", 'context,choices,answer\nIs it?,"[""no"", ""yes"", ""007""]",2.0\n'),
        ("q.csv", "context,choices,answer\nIs it?,\"['no', 'yes', '007']\",2\n"),
        ("q.yaml", "- context: Is it?\n  choices: [no, yes, 007]\n  answer: 2\n"),
        ("q.yaml", "- Prompt: Is it?\n  choices: {A: no, B: yes, C: 007}\n  answer: C\n"),
    ],
)
def test_every_choice_format_gives_the_same_item(tmp_path, name, text):
    assert [get_choice_fields(item) for item in load_choice_items(write_file(tmp_path, name, text))] == [ITEM]


def test_pandas_and_numpy_values_are_converted_to_python_values():
    rows = [ITEM | {"choices": np.array(ITEM["choices"]), "answer": np.int64(2), "type": kind} for kind in ("a", None)]
    assert load_choice_items(pd.DataFrame(rows)) == [ITEM | {"type": "a"}, ITEM]


def test_input_rows_are_not_mutated():
    rows = [{"Question": "Is it?", "A": "no", "B": "yes", "answer": "yes"}]
    before = copy.deepcopy(rows)
    assert load_choice_items(iter(rows))[0]["answer"] == 1
    assert rows == before


@pytest.mark.parametrize(
    "fields",
    [
        {"context": "goal", "choices": "options.text", "answer": "label"},
        {"context": "Goal", "choices": ["options.text.0", "options.text.1", "last"], "answer": "label"},
        lambda row: {"context": row["GOAL"], "choices": row["options"]["text"], "answer": row["label"]},
    ],
)
def test_other_field_names_are_mapped(fields):
    row = {"goal": "Is it?", "options": {"text": ["no", "yes", "007"]}, "last": "007", "label": 2}
    assert get_choice_fields(load_choice_items([row], fields=fields)[0]) == ITEM


def test_all_invalid_rows_are_reported_by_file_row_and_field(tmp_path):
    text = "context,A,B,C,answer\nok,x,y,z,0\n\nfar,x,y,z,7\ngap,x,,z,0\none,x,,,0\nnone,x,y,z,\n,x,y,z,0\n"
    with pytest.raises(SetupError) as error:
        load_choice_items(write_file(tmp_path, "quiz.csv", text))
    lines = [line.removeprefix(str(tmp_path / "quiz.csv")) for line in str(error.value).splitlines()]
    assert [line.split(":")[0] for line in lines] == [f", row {row}" for row in range(4, 9)]
    assert [line.split('"')[1] for line in lines] == ["answer", "choices", "choices", "answer", "context"]
    assert lines[0].endswith('"answer" is 7, but there are 3 choices, numbered 0 to 2.')


@pytest.mark.parametrize(
    ("items", "cause"),
    [
        ([], "empty"),
        (ITEM, "got dict"),
        (["Is it?"], "row 1: an item must be a mapping"),
        ([ITEM | {"context": None}], '"context" must be text, got None'),
        ([ITEM | {"prompt": "Well?"}], '"context" and "prompt" are both given'),
        ([ITEM | {"context": ["a"]}], '"context" must be text'),
        ([ITEM | {"context": "\ud83d"}], "surrogate"),
        ([ITEM | {"choices": ["a", " ", "c"]}], "empty choice"),
        ([ITEM | {"choices": "['a' 'b' 'c']"}], "not a list"),
        ([ITEM | {"answer": [0, 1]}], "must be one"),
        ([ITEM | {"Answer": 0}], "given twice"),
        ([ITEM | {"messages": [{"role": "user", "content": "Hi"}]}], "both given"),
        ([{"context": "x", "A": "a", "B": "b", "D": "d", "answer": 0}], "not consecutive"),
        ([{"messages": [{"from": "human"}], "choices": ["a", "b"], "answer": 0}], '"role" and "content"'),
        ([{"ctx": "x"}] * 3, "row 1 and every row after it.*`fields`"),
    ],
)
def test_malformed_item_is_rejected(items, cause):
    with pytest.raises(SetupError, match=cause):
        load_choice_items(items)


def test_empty_context_column_requires_a_fields_function(tmp_path):
    path = write_file(tmp_path, "pairs.csv", "context,A,B,answer\n,He runs.,He run.,A\n")
    with pytest.raises(SetupError, match="empty in every row"):
        load_choice_items(path)
    assert load_choice_items(path, fields=lambda row: row | {"context": ""})[0]["choices"] == ["He runs.", "He run."]
    assert load_choice_items([ITEM | {"context": ""}])[0]["context"] == ""


def test_probes_with_only_empty_prompts_are_rejected(tmp_path):
    with pytest.raises(SetupError, match='row 2: "prompt" is empty'):
        load_probe_items(write_file(tmp_path, "p.csv", "prompt,expect\n,milk\n,tea\n"))


def test_row_with_a_single_cell_has_a_specific_error(tmp_path):
    with pytest.raises(SetupError, match="row 3: the row contains only 'Total: 1'"):
        load_choice_items(write_file(tmp_path, "q.csv", "context,A,B,answer\nIs it?,no,yes,A\nTotal: 1\n"))


def test_type_labels_are_normalized_to_the_most_frequent_variant():
    items = load_choice_items([ITEM | {"type": kind} for kind in ("Cause. ", "cause", "cause", "need")])
    assert [item["type"] for item in items] == ["cause", "cause", "cause", "need"]


def test_expect_cell_is_split_but_expect_exact_cell_is_not(tmp_path):
    text = 'prompt,Expect,expect exact\na,"milk, ice cream|1,000",\nb,,"Yes, please"\n'
    assert load_probe_items(write_file(tmp_path, "p.csv", text)) == [
        {"prompt": "a", "expect": ["milk", "ice cream", "1,000"]},
        {"prompt": "b", "expect_exact": "Yes, please"},
    ]


@pytest.mark.parametrize(
    ("expectation", "cause"),
    [
        ({}, "no expectation"),
        ({"expect": []}, "no expectation"),
        ({"expect": [" "]}, "no expectation"),
        ({"expect": ["?"]}, "no letter or digit"),
        ({"expect_regex": "("}, "invalid regex"),
    ],
)
def test_unsatisfiable_probe_is_rejected(expectation, cause):
    with pytest.raises(SetupError, match=cause):
        load_probe_items([{"prompt": "a", **expectation}])


def test_item_kind_is_inferred_from_the_first_row():
    assert load_items(iter([ITEM])) == [ITEM]
    assert load_items(iter(["Once upon"])) == [{"prompt": "Once upon"}]
