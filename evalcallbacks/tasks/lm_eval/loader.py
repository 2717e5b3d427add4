"""Loads lm-eval tasks and isolates calls into lm-eval. No other module uses lm-eval's private names."""

import copy
import difflib
import functools
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

from evalcallbacks.errors import SetupError, format_value, make_missing_package_error
from evalcallbacks.utils.rng import preserve_rng_state

TaskSpec = str | Path | dict[str, Any]

#: lm-eval's default seed for NumPy and for few-shot sampling.
LM_EVAL_SEED = 1234


class LoadedTasks(NamedTuple):
    """The lm-eval task objects of one task, group or tag."""

    name: str
    tasks: list[Any]
    #: The metrics that a group macro-averages: every task has equal weight, regardless of its size.
    macro_metrics: set[str]


@contextmanager
def lm_eval_context() -> Iterator[None]:
    """Wrap a call into lm-eval: seed the global generators as lm-eval does, and restore them on exit.

    Also cache compiled Jinja templates. lm-eval compiles one per render, which takes longer than a small model runs.
    """
    environment, compile_cached = _load_jinja_environment()
    with preserve_rng_state(), patch.object(environment, "from_string", compile_cached):
        random.seed(0)
        np.random.seed(LM_EVAL_SEED)
        yield


@functools.cache
def _load_jinja_environment() -> tuple[Any, Callable[..., Any]]:
    try:
        with preserve_rng_state():  # Imports may consume random numbers.
            from lm_eval.utils import env
    except ImportError as error:
        raise make_missing_package_error("LMEval", "lm-eval>=0.4.13", error) from None
    return env, functools.lru_cache(maxsize=1024)(env.from_string)


def load_tasks(spec: TaskSpec, overrides: dict[str, Any] | None, include_path: str | Path | None) -> LoadedTasks:
    """Load a task, or every task of a group or tag. This reads or downloads their datasets."""
    from lm_eval.tasks.manager import TaskFactory

    if include_path is not None and not Path(include_path).is_dir():
        raise SetupError(f"include_path must be a directory, got {include_path}.")
    manager, entry = _resolve_spec(spec, include_path)
    try:
        built = TaskFactory().build(entry, overrides=copy.deepcopy(overrides), registry=manager.task_index)
        loaded = manager.load(built)
    except Exception as error:
        raise SetupError(f"lm-eval could not load {entry.name}: {type(error).__name__}: {error}") from error
    group = loaded["groups"].get(entry.name)
    macro_metrics = {mean.metric for mean in (group and group.aggregate_metric_list) or [] if not mean.weight_by_size}
    return LoadedTasks(entry.name, list(loaded["tasks"].values()), macro_metrics)


def _resolve_spec(spec: TaskSpec, include_path: str | Path | None) -> tuple[Any, Any]:
    """Return the task manager and index entry for `spec`. lm-eval's own loader fails on a group that is not indexed."""
    from lm_eval.tasks._index import TaskIndex
    from lm_eval.tasks._yaml_loader import load_yaml

    if not isinstance(spec, dict) and Path(spec).suffix not in (".yaml", ".yml"):
        manager = get_task_manager(include_path, defaults=True)
        if (name := str(spec)) not in manager.task_index:
            similar = ", ".join(difflib.get_close_matches(name, manager.all_tasks)) or "none"
            raise SetupError(f"lm-eval has no task named {name!r} (similar: {similar}). `lm-eval ls tasks` lists them.")
        return manager, manager.task_index[name]
    try:
        config = spec if isinstance(spec, dict) else load_yaml(spec)
        entry = TaskIndex.entry_from_config(config)
    except Exception as error:
        raise SetupError(f"{format_value(spec)} is not an lm-eval config: {type(error).__name__}: {error}") from error
    if entry is None:
        raise SetupError(f'{format_value(spec)} is not an lm-eval config: it has no "task" or "group".')
    # Indexing lm-eval's thousands of files takes seconds, and a single task's config needs none of them.
    return get_task_manager(include_path, defaults=isinstance(config.get("task"), list)), entry


@functools.cache
def get_task_manager(include_path: str | Path | None, defaults: bool) -> Any:
    """Return a cached `TaskManager`. With `defaults`, it also indexes the tasks that lm-eval ships."""
    from lm_eval.tasks import TaskManager

    return TaskManager(include_path=include_path, include_defaults=defaults)


def get_filter_names(task: Any) -> list[str]:
    """Return the names of the filter pipelines of an lm-eval task."""
    return [ensemble.name for ensemble in task._filters]
