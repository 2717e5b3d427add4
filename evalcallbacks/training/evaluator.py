"""`Evaluator`: the part of a session that holds the model. It runs the tasks, and aborts on a signal."""

from collections.abc import Callable, Sequence

from evalcallbacks.engine.language_model import LanguageModel
from evalcallbacks.evaluation.runner import TaskRunner
from evalcallbacks.schema import Result
from evalcallbacks.tasks.base import Task, get_task_max_length
from evalcallbacks.utils.console import ProgressReporter


class _EvaluationAborted(BaseException):
    """Not an `Exception`, which the runner would record as a task failure."""


class Evaluator:
    """Prepares `tasks` for `lm`. `is_interrupted` is polled between batches."""

    def __init__(
        self, lm: LanguageModel, tasks: Sequence[Task], is_interrupted: Callable[[], bool] = lambda: False
    ) -> None:
        self.lm = lm
        self.ranks = lm.ranks
        self.tasks = tasks
        self.is_interrupted = is_interrupted
        self.runner = TaskRunner(lm, tasks)
        self.max_lengths = {task.name: get_task_max_length(task, lm) for task in tasks}

    def run_tasks(self, step: int, *, strict: bool) -> dict[str, Result] | None:
        """Return the results by task name, or None if any rank was interrupted. Call it on every rank."""
        reporter = ProgressReporter(step)
        is_aborted = False

        def on_progress(task_name: str, fraction: float) -> None:
            nonlocal is_aborted
            if self.is_interrupted() and self.ranks.world_size == 1:
                raise _EvaluationAborted
            if self.is_interrupted() and not strict:
                # One rank cannot abort alone. It fails each remaining task, which all ranks then skip.
                is_aborted = True
                raise InterruptedError
            if self.ranks.rank == 0:
                reporter(task_name, fraction)

        try:
            results = self.runner.run(step, strict=strict, progress=on_progress)
        except _EvaluationAborted:
            return None
        return None if any(self.ranks.all_gather(is_aborted)) else results
