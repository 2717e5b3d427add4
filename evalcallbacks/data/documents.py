"""Streams the documents of a text corpus from text, JSON Lines, CSV and TSV files."""

import csv
import io
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

import orjson

from evalcallbacks.data.readers.files import JSON_SUFFIXES, get_format_suffix, open_file
from evalcallbacks.data.readers.tables import HEADER_SEARCH_LENGTH, create_csv_reader, find_header
from evalcallbacks.errors import SetupError

END_OF_TEXT = "<|endoftext|>"
#: A longer document is split into chunks of up to twice this many characters.
CHUNK_LENGTH = 1 << 20
#: In characters.
MAX_JSON_RECORD_LENGTH = 1 << 28
TEXT_FIELDS = ("text", "story", "content", "document")
_INPUT_FIELDS = ("system", "instruction", "context", "input", "prompt", "question")
#: The fields of a fine-tuning example, in the order in which they are joined.
FINE_TUNING_FIELDS = (*_INPUT_FIELDS, "output", "completion", "response", "answer", "chosen")

_TABLE_SUFFIXES = (".csv", ".tsv")
_COLUMNAR_SUFFIXES = (".parquet", ".arrow")
_TEXT_SUFFIXES = tuple(suffix + gz for suffix in (".txt", ".md", ".rst", ".jsonl", ".ndjson") for gz in ("", ".gz"))
#: A directory yields the first group that it contains. Next to text files, a `.json` file is usually metadata.
_SUFFIX_GROUPS = ((*_TEXT_SUFFIXES, ".json.gz"), ".json", (*_TABLE_SUFFIXES, ".csv.gz", ".tsv.gz"), _COLUMNAR_SUFFIXES)
#: Downloaded datasets include these files, which are not part of the corpus.
_METADATA_STEMS = ("readme", "license", "licence")


class Passage(NamedTuple):
    """A document, or a chunk of a long document, with the line on which it starts."""

    text: str
    file: Path
    line: int
    #: Whether the previous passage belongs to the same document.
    is_continuation: bool = False


def list_document_files(path: str | os.PathLike[str]) -> list[Path]:
    """Return `[path]` for a file. For a directory, return its non-hidden corpus files at any depth, sorted."""
    root = Path(path).expanduser()
    if not root.exists():
        raise SetupError(f"{root}: there is no such file or directory (working directory: {Path.cwd()}).")
    if not root.is_dir():
        return [root]
    visible = [file for file in root.rglob("*") if not any(part[0] == "." for part in file.relative_to(root).parts)]
    groups = [[file for file in visible if file.name.lower().endswith(suffixes)] for suffixes in _SUFFIX_GROUPS]
    groups = [sorted(filter(Path.is_file, files)) for files in groups]
    corpus_groups = (files for files in groups if any(file.stem.lower() not in _METADATA_STEMS for file in files))
    if files := next(corpus_groups, groups[0]):
        return files
    raise SetupError(f"{root}: no file ends in {', '.join(_SUFFIX_GROUPS[0])}. For another suffix, pass the file path.")


def is_json_lines(file: Path) -> bool:
    """Return whether `file` is read as JSON Lines or as a JSON array."""
    return get_format_suffix(file) in JSON_SUFFIXES


def is_table(file: Path) -> bool:
    """Return whether `file` is read as CSV or TSV."""
    return get_format_suffix(file) in _TABLE_SUFFIXES


def read_documents(path: str | os.PathLike[str]) -> Iterator[str]:
    """Yield the text of each passage of `read_passages`."""
    return (passage.text for passage in read_passages(path))


def read_passages(path: str | os.PathLike[str]) -> Iterator[Passage]:
    """Yield every non-blank document in order, with surrounding whitespace stripped.

    A text file is split at `<|endoftext|>`. A JSON line, a JSON array entry or a table row is one document: a string,
    or an object with one of `TEXT_FIELDS`, with `messages`, or with `FINE_TUNING_FIELDS`.
    """
    for file in list_document_files(path):
        if get_format_suffix(file) in _COLUMNAR_SUFFIXES:
            raise SetupError(f"{file}: unsupported format. Export its text as JSON Lines, for example with `to_json`.")
        read = _read_json if is_json_lines(file) else _read_table if is_table(file) else _read_plain_text
        # Invalid bytes are decoded as surrogates, so that the error can report their line.
        with open_file(file) as binary, io.TextIOWrapper(binary, "utf-8-sig", "surrogateescape") as stream:
            yield from read(stream, file)


def read_sections(path: str | os.PathLike[str], size: int) -> Iterator[tuple[str, bool]]:
    """Yield the documents in sections of at most `size` characters, and whether each section starts a document."""
    for passage in read_passages(path):
        start = 0
        while start < len(passage.text):
            section = passage.text[start : start + size + 1]
            if len(section) > size:
                section = section[: _find_split_offset(section)]
            yield section, start == 0 and not passage.is_continuation
            start += len(section)


def _read_plain_text(stream: TextIO, file: Path) -> Iterator[Passage]:
    line = 1
    buffer = ""
    is_continuation = False
    while block := stream.read(CHUNK_LENGTH):
        _validate_utf8(block, file, line + buffer.count("\n"))
        *documents, buffer = (buffer + block).split(END_OF_TEXT)
        for document in documents:
            yield from _create_passage(document.rstrip(), file, line, is_continuation)
            line += document.count("\n")
            is_continuation = False
        if len(buffer) > CHUNK_LENGTH:
            chunk = buffer[: _find_split_offset(buffer)]
            buffer = buffer[len(chunk) :]
            yield from _create_passage(chunk, file, line, is_continuation)
            line += chunk.count("\n")
            is_continuation = is_continuation or not chunk.isspace()
    yield from _create_passage(buffer.rstrip(), file, line, is_continuation)


def _read_json(stream: TextIO, file: Path) -> Iterator[Passage]:
    is_first = True
    for line, record in enumerate(iter(lambda: stream.readline(MAX_JSON_RECORD_LENGTH), ""), 1):
        if record.isspace():
            continue
        if is_array := is_first and record.lstrip().startswith("["):
            record += stream.read(MAX_JSON_RECORD_LENGTH - len(record))
        is_first = False
        if len(record) == MAX_JSON_RECORD_LENGTH:
            raise SetupError(f"{file}, line {line}: exceeds {len(record):,} characters. Write one document per line.")
        try:
            parsed = orjson.loads(record)
        except orjson.JSONDecodeError as error:
            _validate_utf8(record, file, line)
            line += record.rstrip().count("\n", 0, error.pos)
            raise SetupError(f"{file}, line {line}: not JSON ({error.msg}). Write one document per line.") from error
        for entry, document in enumerate(parsed if is_array else [parsed], 1):
            if (text := _extract_text(document)) is None:
                actual = f"Its fields are {list(document)[:12]}" if isinstance(document, dict) else "Not an object"
                location = f"entry {entry}" if is_array else f"line {line}"
                raise SetupError(f'{file}, {location}: no text. {actual}; write each document as {{"text": "..."}}.')
            yield from _split_into_chunks(text.strip(), file, line)


def _read_table(stream: TextIO, file: Path) -> Iterator[Passage]:
    head = stream.readlines(HEADER_SEARCH_LENGTH)
    header = find_header(file, "".join(head), (*TEXT_FIELDS, *FINE_TUNING_FIELDS))
    if header is None:
        return
    lines = itertools.chain(head, stream)
    reader = create_csv_reader((_validate_utf8(text, file, number) for number, text in enumerate(lines, 1)), header)
    line = 1
    try:
        names = next(itertools.islice(reader, header.row - 1, None))
        if _extract_text(dict.fromkeys(names, "")) is None:
            raise SetupError(
                f'{file}, line {reader.line_num}: no text column among {names[:12]}. Rename one to "text", '
                "or change the suffix to .txt to read the file as plain text."
            )
        line = reader.line_num + 1
        for cells in reader:
            if any(cells[len(names) :]):
                raise csv.Error("more cells than the header has columns")
            if cells != names:  # Concatenated files repeat the header.
                text = _extract_text(dict(zip(names, cells, strict=False))) or ""
                yield from _split_into_chunks(text.strip(), file, line)
            line = reader.line_num + 1
    except csv.Error as error:
        raise SetupError(f'{file}, line {line}: {error}. Quote each text cell, and escape " as "".') from error


def _extract_text(record: object) -> str | None:
    if isinstance(record, str):
        return record
    fields = {name.strip().lower(): value for name, value in record.items()} if isinstance(record, dict) else {}
    for name in TEXT_FIELDS:
        if isinstance(text := fields.get(name), str):
            return text
    if isinstance(messages := fields.get("messages"), list):
        contents = [message.get("content") for message in messages if isinstance(message, dict)]
        blocks = [block for content in contents for block in (content if isinstance(content, list) else [content])]
        parts = [block.get("text") if isinstance(block, dict) else block for block in blocks]
    else:
        parts = [fields.get(name) for name in FINE_TUNING_FIELDS]
    if texts := [part for part in parts if isinstance(part, str)]:
        return "\n".join(filter(None, texts))
    return "" if any(fields.get(name, "") is None for name in TEXT_FIELDS) else None  # pandas writes "" as null.


def _split_into_chunks(text: str, file: Path, line: int) -> Iterator[Passage]:
    for start in range(0, len(text), CHUNK_LENGTH):
        yield Passage(text[start : start + CHUNK_LENGTH], file, line, start > 0)


def _create_passage(text: str, file: Path, line: int, is_continuation: bool) -> Iterator[Passage]:
    if stripped := text if is_continuation else text.lstrip():
        yield Passage(stripped, file, line + text.count("\n", 0, len(text) - len(stripped)), is_continuation)


def _find_split_offset(text: str) -> int:
    """Prefer a blank line, then a line break, then a space. Never split inside `END_OF_TEXT`."""
    max_offset = len(text) - len(END_OF_TEXT)
    offsets = (text.rfind(separator, max_offset // 2, max_offset) for separator in ("\n\n", "\n", " "))
    return next((offset for offset in offsets if offset > 0), max_offset)


def _validate_utf8(text: str, file: Path, line: int) -> str:
    offset = text.find("\0")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        offset = error.start
    if offset < 0:
        return text
    line += text.count("\n", 0, offset)
    cause = "a NUL byte, like a UTF-16 or binary file" if text[offset] == "\0" else "an invalid byte"
    raise SetupError(f"{file}, line {line}: not UTF-8 text: it contains {cause}. Save it as UTF-8.")
