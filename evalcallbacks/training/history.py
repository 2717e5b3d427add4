"""`MetricHistory`: a run's curves, verdicts and failure counts. It does no I/O."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from evalcallbacks.reports.terminal import get_nan_notes
from evalcallbacks.schema import Estimate, Metric, Record
from evalcallbacks.stats.saturation.curve import Curve
from evalcallbacks.stats.saturation.verdict import DEFAULT_MIN_GAIN, Verdict
from evalcallbacks.store.serialization import select_fields
from evalcallbacks.tasks.base import Task
from evalcallbacks.utils.console import log_and_suppress_errors


def get_task_tags(*tasks: Task) -> list[str]:
    """Return the tag `<task>/<metric>` of every metric of `tasks`."""
    return [f"{task.name}/{metric.name}" for task in tasks for metric in task.metrics]


def get_main_tag(task: Task) -> str:
    """Return the tag of the task's first metric."""
    return get_task_tags(task)[0]


def load_curves(states: Mapping[str, Any], tags: Iterable[str]) -> dict[str, Curve]:
    """Deserialize the curves of those `tags` that `states` contains. Unknown keys are ignored."""
    return {
        tag: Curve.from_state_dict({**states[tag], "metric": select_fields(Metric, states[tag]["metric"])})
        for tag in tags
        if tag in states
    }


@dataclass
class TaskStatus:
    """What a run records about one task besides its curves."""

    fingerprint_digest: str = ""
    evaluation_count: int = 0
    failure_count: int = 0
    last_error: str = ""
    #: The `max_length` of the latest successful result, and of the latest result with truncated items.
    max_length: int | None = None
    truncation_length: int | None = None
    has_max_length: bool = False


class MetricHistory:
    """One curve per tag and one `TaskStatus` per task. Only rank 0's instance is filled."""

    def __init__(self, tasks: Sequence[Task], last_step: int | None = None, min_gain: float = DEFAULT_MIN_GAIN) -> None:
        self.tasks = {task.name: task for task in tasks}
        self.last_step = last_step
        self.min_gain = min_gain
        self.statuses = {name: TaskStatus() for name in self.tasks}
        self.curves: dict[str, Curve] = {}
        for name in self.tasks:
            self.reset_curves(name)

    def reset_curves(self, task_name: str) -> None:
        """Replace the task's curves with empty ones."""
        task = self.tasks[task_name]
        self.curves.update(zip(get_task_tags(task), map(Curve, task.metrics), strict=True))
        self.statuses[task_name].truncation_length = None

    def add_record(self, record: Record) -> None:
        """Add one point to each curve of the record's task."""
        result = record.result
        status = self.statuses[result.task]
        status.evaluation_count += 1
        if (error := result.error or next(iter(get_nan_notes(result)), None)) is not None:
            status.failure_count += 1
            status.last_error = error
        if result.error is None:
            status.max_length = result.max_length
            status.has_max_length = True
        if result.truncated:
            status.truncation_length = result.max_length
        for metric in result.definitions:
            curve = self.curves[result.tag(metric.name)]
            curve.add(record.step, result.metrics[metric.name], result.items, record.learning_rate)

    def get_latest_estimates(self) -> dict[str, Estimate]:
        """Return the latest estimate of each non-empty curve."""
        return {tag: curve.estimates[-1] for tag, curve in self.curves.items() if curve.steps}

    def get_estimates(self) -> dict[str, dict[int, Estimate]]:
        """Return the estimates of each non-empty curve by step."""
        curves = self.curves.items()
        return {tag: dict(zip(curve.steps, curve.estimates, strict=True)) for tag, curve in curves if curve.steps}

    def compute_verdicts(self, tags: Sequence[str] | None = None) -> dict[str, Verdict]:
        """Return the verdict of each non-empty curve in `tags` (default: all). A failed fit is logged and skipped."""
        verdicts = {}
        for tag in self.curves if tags is None else tags:
            with log_and_suppress_errors(f"The verdict of {tag} could not be computed"):
                if self.curves[tag].steps:
                    verdicts[tag] = self.curves[tag].get_verdict(self.last_step, self.min_gain)
        return verdicts

    def state_dict(self) -> dict[str, Any]:
        """Return each task's checkpoint state by task name."""
        return {
            name: {
                "fingerprint": status.fingerprint_digest,
                "curves": {tag: self.curves[tag].state_dict() for tag in get_task_tags(self.tasks[name])},
                "attempts": status.evaluation_count,
                "failures": status.failure_count,
                "error": status.last_error,
                "cut_to": status.truncation_length,
                "max_length": status.max_length,
            }
            for name, status in self.statuses.items()
        }

    def load_state_dict(self, task_states: Mapping[str, Any]) -> None:
        """Restore the tasks that `task_states` contains."""
        for name in self.tasks.keys() & task_states.keys():
            state = task_states[name]
            self.curves |= load_curves(state["curves"], get_task_tags(self.tasks[name]))
            self.statuses[name] = TaskStatus(
                fingerprint_digest=state["fingerprint"],
                evaluation_count=state["attempts"],
                failure_count=state["failures"],
                last_error=state["error"],
                max_length=state.get("max_length", state.get("cut_to")),
                truncation_length=state.get("cut_to"),
                has_max_length=True,
            )

    def export_curves(self) -> dict[str, Any]:
        """Return the curves as plain data. Unlike `state_dict`, it keeps every point."""
        return {
            "settings": (self.last_step, self.min_gain),
            "curves": {tag: curve.state_dict() for tag, curve in self.curves.items()},
            "points": {tag: (curve.steps, list(map(tuple, curve.estimates))) for tag, curve in self.curves.items()},
        }

    def import_curves(self, exported: Mapping[str, Any]) -> None:
        """Replace the curves with those that another process exported."""
        self.last_step, self.min_gain = exported["settings"]
        self.curves |= load_curves(exported["curves"], self.curves)
        for tag, (steps, estimates) in exported["points"].items():
            self.curves[tag].steps = steps
            self.curves[tag].estimates = [Estimate(*estimate) for estimate in estimates]
