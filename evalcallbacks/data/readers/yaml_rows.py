"""Reads YAML with every scalar as a string, so that `no`, `null` and `007` are not converted.

Values are built from parser events, because PyYAML's composer recurses in C and has no depth or size limit.
"""

from pathlib import Path
from typing import Any

import yaml

from evalcallbacks.data.readers.files import MAX_BYTES, MAX_DEPTH, read_text
from evalcallbacks.data.readers.json_rows import DEPTH_LIMIT_MESSAGE, extract_rows
from evalcallbacks.errors import InvalidRowError, SetupError, format_value

MAX_YAML_BYTES = 64 * 2**20
#: The bytes that each value adds to its text length when the size of alias expansion is estimated.
VALUE_OVERHEAD_BYTES = 16


def read_yaml(path: Path) -> list[tuple[int, Any]]:
    """Return the rows of every document in the file, numbered from 1."""
    text = read_text(path, MAX_YAML_BYTES)
    parser = getattr(yaml, "CBaseLoader", yaml.BaseLoader)(text)
    builder = _ValueBuilder(parser.get_event)
    try:
        documents = builder.build_documents()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        excerpt = "\n".join(text.split("\n")[max(line - 1, 0) : line + 1])
        raise SetupError(
            f"{path}, line {line + 1}: not valid YAML near {format_value(excerpt)}: {error.problem}. "
            "Indent with spaces, and quote text that contains a colon or starts with a symbol."
        ) from None
    except yaml.YAMLError as error:
        raise SetupError(f"{path}: not valid YAML: {error}") from None
    except InvalidRowError as error:
        raise SetupError(f"{path}, line {builder.line + 1}: {error}") from None
    return list(enumerate((row for document in documents if document for row in extract_rows(document)), 1))


class _ValueBuilder:
    def __init__(self, next_event: Any) -> None:
        self.events = iter(next_event, None)
        self.anchors: dict[str, tuple[Any, int]] = {}
        self.size = 0
        self.line = 0

    def build_documents(self) -> list[Any]:
        starts = (event for event in self.events if type(event) is yaml.DocumentStartEvent)
        return [self.build_value(next(self.events), 0) for _ in starts]

    def build_value(self, event: Any, depth: int) -> Any:
        initial_size = self.size
        self.size += VALUE_OVERHEAD_BYTES
        if type(event) is yaml.ScalarEvent:
            value = event.value
            self.size += len(value)
        else:
            self.line = event.start_mark.line
            if type(event) is yaml.AliasEvent:
                return self.resolve_alias(str(event.anchor))
            value = self.build_collection(event, depth + 1)
        if event.anchor:
            self.anchors[event.anchor] = value, self.size - initial_size
        return value

    def build_collection(self, start: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise InvalidRowError(DEPTH_LIMIT_MESSAGE)
        values = []
        size = 0
        scalar_type = yaml.ScalarEvent
        for event in self.events:
            if type(event) is scalar_type and not event.anchor:  # Fast path: most events need no recursive call.
                values.append(text := event.value)
                size += VALUE_OVERHEAD_BYTES + len(text)
            elif isinstance(event, yaml.CollectionEndEvent):
                break
            else:
                values.append(self.build_value(event, depth))
        self.size += size
        if type(start) is yaml.SequenceStartEvent:
            return values
        self.line = start.start_mark.line
        return _build_mapping(values[::2], values[1::2])

    def resolve_alias(self, anchor: str) -> Any:
        if anchor not in self.anchors:
            raise InvalidRowError(f"the alias {format_value(anchor)} has no anchor. Quote text that starts with *.")
        value, size = self.anchors[anchor]
        self.size += size
        if self.size > MAX_BYTES:
            raise InvalidRowError(f"aliases expand to more than {MAX_BYTES // 2**20} MiB, which is the limit.")
        return value


def _build_mapping(keys: list[Any], values: list[Any]) -> dict[str, Any]:
    try:
        mapping = dict(zip(keys, values, strict=True))
    except TypeError:
        raise InvalidRowError("a key is not text. Quote text that starts with { or [.") from None
    if len(mapping) < len(keys):
        raise InvalidRowError("a key is given twice. Check that each item starts with a dash.")
    merged = mapping.pop("<<", [])
    for base in merged if isinstance(merged, list) else [merged]:
        if not isinstance(base, dict):
            raise InvalidRowError('"<<" can merge only mappings.')
        mapping = base | mapping
    return mapping
