"""Writes results to TensorBoard, with one point per tag and step in both its Python and its Rust server."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import PurePath
from typing import Any

from fsspec.core import url_to_fs
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.compat.proto.types_pb2 import DT_STRING

from evalcallbacks.loggers.base import Curves, LogEntry, LoggerAdapter, Verdicts, call_all
from evalcallbacks.loggers.compat import TensorBoardLogger, get_tag_prefix, has_default_hp_metric
from evalcallbacks.loggers.tensorboard_layout import merge_layout
from evalcallbacks.loggers.text_summaries import TextSummaryBuilder
from evalcallbacks.reports.event_reader import LAYOUT_TAG, EventLog, is_event_file
from evalcallbacks.reports.figures import HEIGHT, WIDTH, draw_saturation_figure, render_png
from evalcallbacks.reports.scalars import SUMMARY_PREFIX
from evalcallbacks.schema import Metric
from evalcallbacks.store.hyperparameters import filter_hyperparameters
from evalcallbacks.utils.text import escape_control_characters

#: Rendering a figure takes about 0.1 s, so this interval limits the overhead to 0.2%.
SECONDS_PER_FIGURE = 60


def create_tensorboard_logger(directory: str | PurePath) -> TensorBoardLogger:
    """Create a logger that writes event files directly into `directory`. Close it with `finalize(status)`."""
    return TensorBoardLogger(str(directory))


def flush_or_reset_writer(summary_writer: Any) -> None:
    """Flush a `SummaryWriter`. If that fails, make its next write open a new event file, and re-raise."""
    try:
        summary_writer.flush()
    except Exception:
        # Its background thread has exited, so every later call would raise, including `close`.
        summary_writer.file_writer = summary_writer.all_writers = None
        raise


class TensorBoardAdapter(LoggerAdapter):
    """Writes scalars, charts, text, figures and hyperparameters to a `TensorBoardLogger`."""

    def __init__(self, logger: Any) -> None:
        super().__init__(logger)
        self._text_builders: dict[str, TextSummaryBuilder] = defaultdict(TextSummaryBuilder)
        self._main_tags: dict[str, str] = {}
        self._last_figure_time = time.monotonic()

    def declare_hparams_metrics(self, tags: Sequence[str], hyperparameters: Mapping[str, Any]) -> None:
        # TensorBoard reads only a run's first column list, and Lightning's contains only `hp_metric`.
        # With `default_hp_metric=False` the user may write their own list, so this one waits for `finish`.
        if has_default_hp_metric(self.logger):
            columns, *_ = self._build_hparams([*tags, "hp_metric"], hyperparameters)
            self._write_values(0, columns.value)

    def begin(self, definitions: Mapping[str, Sequence[Metric]], resume_step: int | None) -> None:
        event_log = self._read_event_log()
        tags = [self._format_tag(f"{task}/{metrics[0].name}") for task, metrics in definitions.items()]
        if resume_step is not None:
            self._purge_points(event_log, resume_step + 1)
        elif any(event_log.points.get(tag) for tag in tags):
            self._purge_points(event_log, 0)
        self._latest_steps = _get_latest_steps(event_log)
        layout = merge_layout(event_log.layout, definitions, self._format_tag)
        self._write_values(0, [_build_string_value(LAYOUT_TAG, "custom_scalars", layout)])

    def log(self, entry: LogEntry) -> None:
        scalars = dict(entry.supporting_scalars)
        texts: dict[str, str] = {}
        for task, result in entry.results.items():
            tag = self._main_tags[task] = result.tag(result.main.name)
            scalars[f"{SUMMARY_PREFIX}{task}"] = result.metrics[result.main.name].value
            texts |= self._text_builders[task].build_summaries(entry.step, result, entry.verdicts.get(tag))
        select_unwritten = partial(self._select_unwritten, entry.step)
        self.logger.log_metrics(dict(select_unwritten(entry.scores)), step=entry.step)
        # The remaining values share one event, because the cost is per event rather than per value.
        values = [Summary.Value(tag=self._format_tag(tag), simple_value=x) for tag, x in select_unwritten(scalars)]
        for tag, text in select_unwritten(texts):
            values.append(_build_string_value(self._format_tag(tag), "text", text.encode()))
        self._write_values(entry.step, values)
        if time.monotonic() - self._last_figure_time > SECONDS_PER_FIGURE * len(self._main_tags):
            self._write_figures(entry.curves, entry.verdicts)

    def finish(self, step: int, curves: Curves, verdicts: Verdicts, hyperparameters: Mapping[str, Any]) -> None:
        call_all([partial(self._write_hparams, step, hyperparameters), partial(self._write_figures, curves, verdicts)])

    def _write_figures(self, curves: Curves, verdicts: Verdicts) -> None:
        """Write each task's saturation figure at the last step that it shows."""
        self._last_figure_time = time.monotonic()
        for task, tag in self._main_tags.items():
            if tag in verdicts and (figure := draw_saturation_figure(tag, curves[tag], verdicts[tag])):
                step = curves[tag].steps[-1]
                for image_tag, png in self._select_unwritten(
                    step, {f"{SUMMARY_PREFIX}{task}/saturation": render_png(figure)}
                ):
                    image = Summary.Image(height=HEIGHT, width=WIDTH, colorspace=4, encoded_image_string=png)
                    self._write_values(step, [Summary.Value(tag=self._format_tag(image_tag), image=image)])

    def _write_hparams(self, step: int, hyperparameters: Mapping[str, Any]) -> None:
        # The HParams tab shows the latest point of each tag, so the scores are not written again.
        for summary in self._build_hparams(self._main_tags.values(), hyperparameters):
            self._write_values(step, summary.value)

    def _build_hparams(self, tags: Iterable[str], hyperparameters: Mapping[str, Any]) -> Any:
        from torch.utils.tensorboard.summary import hparams

        values = dict(_flatten_hyperparameters("", filter_hyperparameters(hyperparameters)))
        return hparams(values, dict.fromkeys(map(self._format_tag, tags)))

    def _purge_points(self, event_log: EventLog, first_step: int) -> None:
        """Hide all points at steps >= `first_step`.

        The Python server ignores a run's first restart marker, and an earlier writer may have written none. The Rust
        server ignores all markers, but drops a tag's later points at any new value, even one that it cannot display.
        """
        for _ in range(2):
            self._file_writer.add_event(Event(session_log=SessionLog(status=SessionLog.START)), first_step)
        stale_tags = [tag for tag, step in _get_latest_steps(event_log).items() if step >= first_step]
        stale_tags = [tag for tag in stale_tags if not tag.startswith("_hparams_/")]
        self._write_values(first_step, [Summary.Value(tag=tag, obsolete_old_style_histogram=b"") for tag in stale_tags])
        event_log.drop_from(first_step)

    def _select_unwritten(self, step: int, values: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        """Yield the entries with no point at `step` or later, and mark them as written."""
        for tag, value in values.items():
            if step > self._latest_steps.get(logged_tag := self._format_tag(tag), -1):
                self._latest_steps[logged_tag] = step
                yield tag, value

    @cached_property
    def _latest_steps(self) -> dict[str, int]:
        return _get_latest_steps(self._read_event_log())

    def _read_event_log(self) -> EventLog:
        self._file_writer.flush()
        event_log = EventLog()
        file_system, _ = url_to_fs(str(self.logger.log_dir))
        for path in sorted(file_system.ls(self.logger.log_dir, detail=False)):
            if is_event_file(PurePath(path).name):
                with file_system.open(path, "rb") as file:
                    event_log.read(file)
        return event_log

    def _write_values(self, step: int, values: Sequence[Any]) -> None:
        if values:
            self._file_writer.add_summary(Summary(value=values), step)
        self._file_writer.flush()  # The next checkpoint must not be ahead of the event file.

    @property
    def _file_writer(self) -> Any:
        return self.logger.experiment._get_file_writer()

    def _format_tag(self, tag: str) -> str:
        return escape_control_characters(get_tag_prefix(self.logger) + tag)


def _flatten_hyperparameters(name: str, value: Any) -> Iterator[tuple[str, float | str]]:
    """Yield `("a/b", leaf)` pairs, with the names that Lightning gives them. A leaf is a finite number or a string."""
    if isinstance(value, list) and all(isinstance(entry, dict) for entry in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for key, entry in value.items():
            yield from _flatten_hyperparameters(f"{name}/{key}" if name else str(key), entry)
    elif name != "_class_path":
        is_finite_number = isinstance(value, int | float) and math.isfinite(value)
        yield escape_control_characters(name), value if is_finite_number else escape_control_characters(value)


def _get_latest_steps(event_log: EventLog) -> dict[str, int]:
    return {tag: points[-1][0] for tag, points in event_log.points.items() if points}


def _build_string_value(tag: str, plugin: str, content: bytes) -> Any:
    metadata = {"plugin_data": {"plugin_name": plugin}}
    return Summary.Value(tag=tag, metadata=metadata, tensor={"dtype": DT_STRING, "string_val": [content]})
