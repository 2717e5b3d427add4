import gzip
import itertools

import pytest

from evalcallbacks.data.readers import rows as rows_module
from evalcallbacks.data.readers.files import read_text
from evalcallbacks.data.readers.rows import read_rows
from evalcallbacks.errors import SetupError


def write_and_read_rows(tmp_path, name, text):
    path = tmp_path / name
    path.write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    rows, errors = read_rows(path)
    errors.raise_if_any()
    return [row for _, row in rows]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", '\ufeff{"a": "no"}\r\n\r\n{"a": "007"}'),
        ("a.JSONL.gz", '{"a": "no"}\n{"a": "007"}\n'),
        ("a.json", '{"a": "no"}\n{"a": "007"}\n'),
        ("a.json", '[\n {"a": "no"},\n {"a": "007"}\n]'),
        ("a.jsonl", '[{"a": "no"}, {"a": "007"}]'),
        ("a.json", '{"version": 1, "items": [{"a": "no"}, {"a": "007"}]}'),
        ("a.yaml", "- a: no\n- a: 007\n"),
        ("a.yml", "items:\n  - {a: no}\n  - {a: 007}\n"),
        ("a.yaml", "---\na: no\n---\na: 007\n---\n"),
        ("a.csv.gz", "a\nno\n007\n"),
    ],
)
def test_every_format_gives_the_same_rows(tmp_path, name, text):
    assert write_and_read_rows(tmp_path, name, text) == [{"a": "no"}, {"a": "007"}]


def test_yaml_anchors_and_merge_keys_are_resolved(tmp_path):
    text = "- &first {a: null, b: &both [1.0, on]}\n- {<<: *first, a: ~}\n- {b: *both}\n"
    shared_list = ["1.0", "on"]
    assert write_and_read_rows(tmp_path, "a.yaml", text) == [
        {"a": "null", "b": shared_list},
        {"a": "~", "b": shared_list},
        {"b": shared_list},
    ]


def test_a_line_separator_inside_a_string_does_not_end_the_row(tmp_path):
    assert write_and_read_rows(tmp_path, "a.jsonl", '{"a": "x\u2028y"}\n{"a": "z"}\n') == [
        {"a": "x\u2028y"},
        {"a": "z"},
    ]


BILLION_LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.jsonl", '{"a": 1}\n{"a": }\n\n{"a"\n', r"(?s)a.jsonl, row 2: not valid JSON.*a.jsonl, row 4: not valid"),
        ("a.json", '[\n{"a": 1},\n]', r"a.json: not valid JSON at line \d"),
        ("a.jsonl", '{"a": 1, "a": 2}\n', "row 1: 'a' is given twice"),
        ("a.yaml", "- a: 1\n  a: 2\n", "line 1: a key is given twice"),
        ("a.yaml", "- a: 1\n- a: b: c\n", "line 2: not valid YAML"),
        ("a.json", "[" * 100_000, "nested more than 32"),
        ("a.jsonl", '{"a": ' + "[" * 40 + "]" * 40 + "}", "nested more than 32"),
        ("a.yaml", "[" * 40 + "]" * 40, "nested more than 32"),
        ("a.yaml", "[" * 100_000, "nested more than 32|nesting depth"),
        ("a.jsonl", '```json\n{"a": 1}\n```', "row 1: not valid JSON .* near '```json'"),
        ("a.yaml", BILLION_LAUGHS, "aliases expand"),
        ("a.yaml", "&a [*a]", "no anchor"),
        ("a.jsonl", "\n", "is empty"),
        ("a.csv", "context,answer\n", "is empty"),
        ("a.xls", "", "unsupported item file format"),
        ("a.xlsx", "a,b", "cannot be read as a workbook"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_file_is_rejected_with_its_cause(tmp_path, name, text, cause):
    with pytest.raises(SetupError, match=cause):
        write_and_read_rows(tmp_path, name, text)


def test_error_names_a_missing_or_truncated_file(tmp_path):
    (tmp_path / "truncated.jsonl.gz").write_bytes(gzip.compress(b'{"a": 1}\n' * 50)[:-10])
    for name in ("missing.jsonl", "truncated.jsonl.gz"):
        with pytest.raises(SetupError, match=f"{name} cannot be read"):
            read_rows(tmp_path / name)


def test_size_limit_applies_to_decompressed_content(tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(b" " * (2**20 + 1)))
    with pytest.raises(SetupError, match="more than 1 MiB"):
        read_text(tmp_path / "a.gz", 2**20)


def test_infinite_iterable_is_rejected(monkeypatch):
    monkeypatch.setattr(rows_module, "MAX_ROWS", 10)
    with pytest.raises(SetupError, match="more than 10 rows"):
        read_rows(itertools.repeat({}))
