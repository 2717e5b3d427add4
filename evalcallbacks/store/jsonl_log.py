"""An append-only JSON Lines file that stays readable if the writer is killed."""

import contextlib
import json
from pathlib import Path

from evalcallbacks.schema import Row


class JsonlLog:
    """A log of rows that several processes may append to. If `path` is None, the rows are kept in memory."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self._offset = 0
        self._unread_rows: list[Row] = []

    def append(self, *rows: Row) -> None:
        """Append `rows`, first terminating any incomplete last line."""
        if self.path is None:
            self._unread_rows.extend(rows)
            return
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("ab+") as file:
            file.seek(max(file.tell() - 1, 0))
            separator = b"" if file.read(1) in (b"", b"\n") else b"\n"
            file.write(separator + "".join(json.dumps(row) + "\n" for row in rows).encode())

    def read_new(self) -> list[Row]:
        """Return the rows appended since the last call, skipping incomplete lines."""
        rows = self._unread_rows
        self._unread_rows = []
        if self.path is None or not self.path.exists():
            return rows
        with self.path.open("rb") as file:
            file.seek(self._offset)
            *lines, _incomplete_line = file.read().split(b"\n")
        for line in lines:
            self._offset += len(line) + 1
            with contextlib.suppress(ValueError):
                rows.append(json.loads(line))
        return rows
