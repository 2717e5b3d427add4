"""Reads TensorBoard event files with the server's purge semantics.

TensorBoard's own reader computes a checksum of every byte in Python, which takes minutes on a long run.
"""

import struct
from collections.abc import Iterator
from typing import Any, BinaryIO

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.util.tensor_util import make_ndarray

LAYOUT_TAG = "custom_scalars__config__"
_MAX_RECORD_BYTES = 2**31  # The size limit of a protocol buffer.


class EventLog:
    """The events of one TensorBoard run. As in the server, a point replaces its tag's points at or after its step.

    Attributes:
        points: Each tag's `(step, value)` pairs, sorted by step. The value is None for non-scalar summaries.
        layout: The latest serialized layout of the Custom Scalars tab.
    """

    def __init__(self) -> None:
        self.points: dict[str, list[tuple[int, float | None]]] = {}
        self.layout = b""
        self._plugins: dict[str, str] = {}

    def read(self, file: BinaryIO) -> None:
        """Add the events of one file. A directory's files must be read in name order."""
        for event in read_events(file):
            if event.session_log.status == SessionLog.START:
                self.drop_from(event.step)
            for value in event.summary.value:
                self._add_value(event.step, value)

    def drop_from(self, step: int) -> None:
        """Purge all points at or after `step`."""
        for points in self.points.values():
            _truncate_points(points, step)

    def _add_value(self, step: int, value: Any) -> None:
        kind = value.WhichOneof("value")
        tag = value.tag
        number = None
        if kind == "simple_value":
            number = value.simple_value
        elif kind == "tensor" and tag == LAYOUT_TAG:
            self.layout = value.tensor.string_val[0]
        elif kind == "tensor" and self._plugins.setdefault(tag, value.metadata.plugin_data.plugin_name) == "scalars":
            number = float(make_ndarray(value.tensor).item())
        points = self.points.setdefault(tag, [])
        _truncate_points(points, step)
        if kind != "obsolete_old_style_histogram":
            points.append((step, number))


def read_events(file: BinaryIO) -> Iterator[Any]:
    """Yield the events of one file, stopping at a truncated record such as a killed writer leaves."""
    while len(header := file.read(12)) == 12:
        length = struct.unpack_from("<Q", header)[0]
        if length > _MAX_RECORD_BYTES or len(record := file.read(length + 4)) < length + 4:
            return
        try:
            yield Event.FromString(record[:length])
        except DecodeError:
            return


def is_event_file(name: str) -> bool:
    """Return whether TensorBoard treats a file with this name as an event file."""
    return "tfevents" in name


def _truncate_points(points: list[tuple[int, float | None]], step: int) -> None:
    while points and points[-1][0] >= step:
        points.pop()
