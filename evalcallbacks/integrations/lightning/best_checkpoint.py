"""`BestCheckpoint`: keeps the checkpoint with the best score, and ranks weights only by their own scores."""

import itertools
from typing import Any

import fsspec
from lightning.pytorch import LightningModule, Trainer

from evalcallbacks.integrations.lightning import checkpoint_files
from evalcallbacks.integrations.lightning.base import OrderedCallback, Priority
from evalcallbacks.integrations.lightning.benchmark import BenchmarkCallback, get_all_tasks, get_benchmarks
from evalcallbacks.integrations.lightning.compat import Checkpoint
from evalcallbacks.integrations.lightning.trainer_info import is_dev_run, log_rank_zero
from evalcallbacks.training.history import get_main_tag, get_task_tags
from evalcallbacks.training.policies import BestScore, validate_tags
from evalcallbacks.utils.console import log_and_suppress_errors


class BestCheckpoint(OrderedCallback, Checkpoint):
    """Saves a checkpoint at each evaluation that improves on the best score, and removes the previous best.

    It never overwrites a file, and never removes one of another run.

    Args:
        monitor: The tag to rank by. By default the main metric of the first task.
        dirpath: The output directory. By default that of the run's other checkpoints.
    """

    STATE_NAME = "BestCheckpoint"

    def __init__(self, monitor: str | None = None, *, dirpath: str | None = None) -> None:
        super().__init__(monitor=monitor)
        self.monitor = monitor
        self.dirpath = dirpath
        self._benchmark: BenchmarkCallback | None = None
        self._tag = ""
        self._needs_grades = False
        self._last_checked_step = -1
        self._set_best(BestScore())

    def get_priority(self, trainer: Trainer) -> Priority:
        return Priority.BEST_CHECKPOINT

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage != "fit":
            return
        tasks = get_all_tasks(trainer)
        tags = [self.monitor] if self.monitor else [get_main_tag(task) for task in tasks[:1]]
        validate_tags("BestCheckpoint", tags, tasks)
        self._tag = tags[0]
        self._needs_grades = any(task.background and self._tag in get_task_tags(task) for task in tasks)
        self._benchmark = next(other for other in get_benchmarks(trainer) if self._tag in get_task_tags(*other.tasks))
        self._benchmark.weights.validate_ranking(trainer, "BestCheckpoint")
        self._benchmark.add_listener(self._save_if_best)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A later best may have replaced the resumed checkpoint's. That file is kept, but its score is unknown.
        path = checkpoint_files.locate_checkpoint(trainer, self.best_model_path if trainer.global_step > 0 else "")
        self._set_best(BestScore() if path is None else self._get_best()._replace(path=path))
        self._last_checked_step = -1
        self._save_if_best(trainer)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        self._save_if_best(trainer)  # Fine-tuning may never improve on the initial weights.

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        self._save_if_best(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save_if_best(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save_if_best(trainer)
        if self.best_model_path:
            when = f"at step {self.best_step:,}" if self.best_step else "before the first step"
            log_rank_zero(trainer, f"The best {self._tag}, {self.best_model_score:.4g} {when}: {self.best_model_path}")

    def state_dict(self) -> dict[str, Any]:
        return {"path": self.best_model_path, "score": self.best_model_score, "step": self.best_step}

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        # Not `load_state_dict`: testing an earlier checkpoint must not change which one is the best.
        if trainer.state.fn == "fit":
            state = checkpoint["callbacks"].get(self.state_key, {})
            self._set_best(BestScore(state.get("path", ""), state.get("score"), state.get("step")))

    def _get_best(self) -> BestScore:
        return BestScore(self.best_model_path, self.best_model_score, self.best_step)

    def _set_best(self, best: BestScore) -> None:
        self.best_model_path, self.best_model_score, self.best_step = best

    def _save_if_best(self, trainer: Trainer) -> None:
        if (benchmark := self._benchmark) is None:
            return
        session = benchmark.session
        step = session.last_evaluated_step
        if step <= self._last_checked_step or step != trainer.global_step:
            return
        self._last_checked_step = step
        if is_dev_run(trainer) or (session.stop_reason and session.stop_reason.is_regression):
            return
        if self._needs_grades:
            benchmark.wait_for_grades(trainer)
        best, score = trainer.strategy.broadcast(self._get_best().compare(session.history.curves[self._tag], step))
        self._set_best(best)
        if score is not None:
            self._save_checkpoint(trainer, benchmark, score)

    def _save_checkpoint(self, trainer: Trainer, benchmark: BenchmarkCallback, score: float) -> None:
        directory = self.dirpath or checkpoint_files.get_checkpoint_directory(trainer)
        stem = f"{directory}/best-{self._tag.replace('/', '-')}-step={trainer.global_step}-{benchmark.run_id}"
        # A resume from an earlier checkpoint reaches the same steps again, with other weights.
        paths = (f"{stem}-v{version}.ckpt" if version else f"{stem}.ckpt" for version in itertools.count())
        path = f"{stem}.ckpt"
        with log_and_suppress_errors(f"{directory} could not be listed"):
            path = next(itertools.filterfalse(checkpoint_files.path_exists, paths)) if trainer.is_global_zero else path
        path = trainer.strategy.broadcast(path)
        previous = self._get_best()
        self._set_best(BestScore(path, score, trainer.global_step))
        with benchmark.use_scored_weights(trainer, weights_only=trainer.global_step == 0):
            if not checkpoint_files.save_checkpoint(trainer, path):
                self._set_best(previous)
                return
        previous_directory, _, previous_name = previous.path.rpartition("/")
        is_from_this_run = previous_directory == path.rpartition("/")[0] and str(benchmark.run_id) in previous_name
        if is_from_this_run and not _is_same_path(previous.path, trainer.ckpt_path):
            with log_and_suppress_errors(f"{previous.path} could not be removed"):
                trainer.strategy.remove_checkpoint(previous.path)


def _is_same_path(path: str, other: object) -> bool:
    return other is not None and fsspec.url_to_fs(path)[1] == fsspec.url_to_fs(str(other))[1]
