"""Runs tasks on all ranks and grades them on rank 0. A task's failure does not affect the other tasks."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from evalcallbacks.engine.language_model import LanguageModel
from evalcallbacks.engine.model.distributed import ShardedFailure
from evalcallbacks.engine.requests import Request, Response
from evalcallbacks.errors import SetupError, reraise_internal_error
from evalcallbacks.evaluation.background import BackgroundGrader
from evalcallbacks.evaluation.result_builder import ResultBuilder
from evalcallbacks.schema import Metric, Result
from evalcallbacks.tasks.base import Task
from evalcallbacks.tasks.registry import create_built_in_tasks

_log = logging.getLogger("evalcallbacks")


def evaluate(
    model: Any,
    tokenizer: Any,
    tasks: Iterable[Task] | Task | None = None,
    *,
    max_length: int | None = None,
    bos: bool | int | str | None = None,
    way: str | None = None,
) -> dict[str, Result]:
    """Evaluate `model` once, without a trainer. Waits for background graders, and propagates a task's exception.

    Args:
        model: A module that maps token ids `[batch, length]` to logits, or has exactly one child that does.
        tokenizer: A `tokenizers.Tokenizer` or its JSON file, a transformers tokenizer, or any object with `encode`
            and `decode`.
        tasks: The tasks to run. Defaults to the built-in tasks.
        max_length: The maximum input length in tokens. Defaults to the model's limit.
        bos: Whether to prepend the BOS token, or the token to prepend. Defaults to the tokenizer's behavior.
        way: The backend, as for `LanguageModel`. Defaults to the fastest that passes the parity check.

    Returns:
        The results by task name.
    """
    tasks = validate_tasks(create_built_in_tasks() if tasks is None else tasks)
    runner = TaskRunner(LanguageModel(model, tokenizer, max_length=max_length, bos=bos, way=way), tasks)
    runner.begin(None, 1, background=False)
    return runner.run(0, strict=True)


def validate_tasks(tasks: Iterable[Task] | Task) -> list[Task]:
    """Return `tasks` as a list. Raise `SetupError` if it is empty, or a task is invalid or has a duplicate name."""
    task_list = [tasks] if isinstance(tasks, Task | type | str) else list(tasks)
    if not task_list:
        raise SetupError("tasks is empty. Pass at least one task, or None for the built-in tasks.")
    names = set()
    for index, task in enumerate(task_list):
        if not isinstance(task, Task):
            raise SetupError(f"tasks[{index}] must be a Task instance such as HellaSwagTiny(), got {task!r}.")
        name = getattr(task, "name", None)
        metrics = getattr(task, "metrics", None)
        if not (isinstance(name, str) and name.strip()):
            raise SetupError(f"tasks[{index}], a {type(task).__name__}, has no `name`.")
        if not (metrics and isinstance(metrics, list | tuple) and all(isinstance(entry, Metric) for entry in metrics)):
            raise SetupError(f'{name}: `metrics` must be a list such as [Metric("accuracy")], got {metrics!r}.')
        if name.casefold() in names:  # Some file systems ignore case.
            raise SetupError(f"Two tasks are named {name!r}. Set a unique `name` for each task.")
        names.add(name.casefold())
    return task_list


class TaskRunner:
    """Runs a fixed list of tasks. Every rank constructs one and calls `run`; only rank 0 gets results."""

    def __init__(self, lm: LanguageModel, tasks: Iterable[Task]) -> None:
        self._lm = lm
        self._builders: dict[str, ResultBuilder] = {}
        self._graders: dict[str, BackgroundGrader] = {}
        with lm.evaluating():
            for task in tasks:
                self._run_on_all_ranks(partial(task.prepare, lm))
                self._builders[task.name] = ResultBuilder(task, lm.tokenizer.fingerprint)
        self.fingerprints = {name: builder.fingerprint for name, builder in self._builders.items()}

    def begin(self, work_directory: Path | None, evaluation_count: int | None, *, background: bool = True) -> None:
        """Start a run of `evaluation_count` evaluations, if known. `work_directory` persists across resumes."""
        self._lm.planned_evaluation_count = evaluation_count
        for name, builder in self._builders.items():
            builder.task.begin(work_directory, evaluation_count)
            if background and builder.task.background:
                self._graders[name] = BackgroundGrader(builder, work_directory)

    def run(
        self, step: int, *, strict: bool = False, progress: Callable[[str, float], None] | None = None
    ) -> dict[str, Result]:
        """Return the results of the foreground tasks. A task's exception becomes a failed result unless `strict`."""
        lm = self._lm
        lm.step = step
        results = {}
        with lm.evaluating():
            shared_seconds = self._compute_declared_requests(step, progress)
            for name, builder in self._builders.items():
                start_time = time.perf_counter() - shared_seconds.get(name, 0.0)
                if progress is not None:
                    lm.progress = partial(progress, name)
                try:
                    outputs = self._run_on_all_ranks(partial(self._run_task, builder.task))
                    result = self._run_on_all_ranks(partial(self._grade_outputs, name, step, outputs, start_time))
                except Exception as error:
                    if strict or isinstance(error, ShardedFailure):
                        error.add_note(f"While evaluating the task {name!r}.")
                        raise
                    reraise_internal_error(error)
                    _log.debug("%s failed at step %d:", name, step, exc_info=True)
                    result = builder.build_failed_result(error)
                if result is not None and lm.ranks.rank == 0:
                    results[name] = replace(result, seconds=time.perf_counter() - start_time)
        return results

    @property
    def has_pending(self) -> bool:
        """Whether any background result is not yet collected."""
        return any(grader.pending_count for grader in self._graders.values())

    def collect(self, timeout: float = 0.0) -> list[tuple[int, Result]]:
        """Return the finished background `(step, result)` pairs. Wait up to `timeout` seconds for the first."""
        results: list[tuple[int, Result]] = []
        deadline = time.monotonic() + timeout
        for grader in self._graders.values():
            results += grader.collect(0.0 if results else max(deadline - time.monotonic(), 0.0))
        return results

    def acknowledge(self, step: int, task: str) -> None:
        """Delete the saved outputs of a background result after it has been stored."""
        self._graders[task].acknowledge(step)

    def resume(self, step: int) -> None:
        """Enqueue the outputs up to `step` that an earlier process left ungraded."""
        for grader in self._graders.values():
            grader.resume(step)

    def close(self) -> None:
        """Cancel the background grading that has not started."""
        for grader in self._graders.values():
            grader.close()

    def _compute_declared_requests(self, step: int, progress: Callable[[str, float], None] | None) -> dict[str, float]:
        """Compute the declared requests of all tasks in shared batches. Return the seconds attributed to each."""
        lm = self._lm
        requests: dict[str, Sequence[Request]] = {}

        def compute_responses() -> dict[Request, Response]:
            requests.update((name, builder.task.get_requests()) for name, builder in self._builders.items())
            if progress is not None:
                lm.progress = partial(progress, ", ".join(name for name in requests if requests[name]))
            return lm.compute_responses(chain.from_iterable(requests.values()))

        try:
            lm.responses = self._run_on_all_ranks(compute_responses)
        except ShardedFailure:
            raise
        except Exception as error:  # Each task then computes its own requests, which isolates the failure.
            reraise_internal_error(error)
            _log.debug("The merged requests failed at step %d:", step, exc_info=True)
            return {}
        task_counts = Counter(chain.from_iterable(requests.values()))
        return {
            name: sum(lm.responses[request].seconds / task_counts[request] for request in task_requests)
            for name, task_requests in requests.items()
        }

    def _run_task(self, task: Task) -> Any:
        self._lm.progress(0.0)
        return task.run(self._lm)

    def _grade_outputs(self, name: str, step: int, outputs: Any, start_time: float) -> Result | None:
        if self._lm.ranks.rank > 0:
            return None
        if name not in self._graders:
            return self._builders[name].build_result(outputs)
        self._graders[name].submit(step, outputs, time.perf_counter() - start_time)
        return None

    def _run_on_all_ranks[T](self, function: Callable[[], T]) -> T:
        """Call `function`. If it raises on any rank, raise on all ranks."""
        try:
            value = function()
        except Exception as error:
            self._lm.ranks.report_failure(error)
            raise
        self._lm.ranks.all_gather(None)
        return value
