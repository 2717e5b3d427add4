"""Supports Lightning's `ModelCheckpoint` and `EarlyStopping` where they monitor a benchmark tag.

Both read the latest published value, which on another schedule would be stale. An evaluation runs before each check.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer

from evalcallbacks.errors import SetupError
from evalcallbacks.integrations.lightning import compat
from evalcallbacks.integrations.lightning.trainer_info import get_callbacks, log_rank_zero
from evalcallbacks.integrations.lightning.weights import WeightSelector
from evalcallbacks.tasks.base import Task
from evalcallbacks.training.history import get_task_tags
from evalcallbacks.utils.introspection import has_base_class_named


class MonitorTriggers(NamedTuple):
    """When monitors read a tag: at multiples of `intervals`, and after validations and epochs."""

    intervals: tuple[int, ...] = ()
    after_epochs: bool = False
    #: A monitored tag is graded in the background.
    needs_grades: bool = False


def find_monitors(trainer: Trainer, tasks: Sequence[Task], *class_names: str) -> list[Any]:
    """Return the callbacks of `class_names` (by default of both classes) that monitor a tag of `tasks`."""
    callbacks = get_callbacks(trainer, *(class_names or ("ModelCheckpoint", "EarlyStopping")))
    return [callback for callback in callbacks if callback.monitor in get_task_tags(*tasks)]


def configure_monitors(trainer: Trainer, tasks: Sequence[Task], weights: WeightSelector) -> MonitorTriggers:
    """Validate the monitors of `tasks`, and return when they need an evaluation."""
    intervals = []
    needs_grades = False
    for monitor in find_monitors(trainer, tasks):
        name = type(monitor).__name__
        tag = monitor.monitor
        task = next(task for task in tasks if tag in get_task_tags(task))
        mode = "max" if task.metrics[get_task_tags(task).index(tag)].higher_is_better else "min"
        if mode != monitor.mode:
            raise SetupError(f"{name}(mode={monitor.mode!r}) conflicts with the direction of {tag}. Set mode={mode!r}.")
        if compat.has_time_interval(monitor):
            raise SetupError(
                f"{name}(train_time_interval=...) cannot monitor {tag}: the value may be stale. "
                f"Use BestCheckpoint({tag!r})."
            )
        if has_base_class_named(monitor, "EarlyStopping"):
            monitor.check_finite = False  # A failed evaluation is NaN, and must not end the run.
        else:
            weights.validate_ranking(trainer, f"{name}(monitor={tag!r})", weights_only=monitor.save_weights_only)
        log_rank_zero(trainer, f"{name} monitors {tag}, so an evaluation runs before each {name} check.")
        intervals.append(compat.get_step_interval(monitor))
        needs_grades |= task.background
    return MonitorTriggers(tuple(filter(None, intervals)), 0 in intervals, needs_grades)


def publish_scores(trainer: Trainer, values: Mapping[str, float]) -> None:
    """Make `values` available to monitors in `trainer.callback_metrics`."""
    trainer.callback_metrics.update({tag: torch.tensor(value, dtype=torch.float64) for tag, value in values.items()})


def invalidate_scores(trainer: Trainer, tasks: Sequence[Task]) -> None:
    """Publish NaN for weights that have no score, so that no monitor uses the score of other weights."""
    publish_scores(trainer, dict.fromkeys(get_task_tags(*tasks), math.nan))
    for early_stopping in find_monitors(trainer, tasks, "EarlyStopping"):
        early_stopping.wait_count = -1  # Its check of the NaN adds 1.
