"""`BenchmarkCallback`: the adapter between an `EvaluationSession` and the hooks of Lightning's `Trainer`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from lightning.pytorch import LightningModule, Trainer

from evalcallbacks.errors import SetupError
from evalcallbacks.evaluation.runner import validate_tasks
from evalcallbacks.integrations.lightning import compat, monitors, trainer_info
from evalcallbacks.integrations.lightning.base import OrderedCallback, Priority
from evalcallbacks.integrations.lightning.checkpoint_files import get_output_directory
from evalcallbacks.integrations.lightning.resolution import ModelResolver
from evalcallbacks.integrations.lightning.signals import SignalDeferral
from evalcallbacks.integrations.lightning.spawn import SpawnResultFile
from evalcallbacks.integrations.lightning.weights import UNSCORED_WEIGHTS_KEY, WeightSelector
from evalcallbacks.schema import Estimate, Result
from evalcallbacks.stats.saturation.verdict import Verdict
from evalcallbacks.store.hyperparameters import filter_hyperparameters
from evalcallbacks.tasks.base import Task
from evalcallbacks.tasks.registry import create_built_in_tasks
from evalcallbacks.training.evaluator import Evaluator
from evalcallbacks.training.history import get_main_tag
from evalcallbacks.training.schedule import EvaluationSchedule
from evalcallbacks.training.session import DEFAULT_GRADING_TIMEOUT, EvaluationSession
from evalcallbacks.utils.console import log_and_suppress_errors
from evalcallbacks.utils.overrides import override_attribute
from evalcallbacks.utils.rng import preserve_rng_state

#: Stored under "evalcallbacks", the key that marks a `BenchmarkCallback`'s state in a checkpoint.
STATE_VERSION = 1
#: One stack per trainer, because the overrides of several benchmark callbacks are nested.
_overrides: WeakKeyDictionary[Trainer, ExitStack] = WeakKeyDictionary()


class BenchmarkCallback(OrderedCallback):
    """Evaluates the model during training: at scheduled optimizer steps, before the first and after the last.

    Args:
        tokenizer: A tokenizer, the path of its JSON file, or an attribute path on the module or datamodule.
        tasks: The tasks to run. By default HellaSwag-tiny, the probes and pass@5.
        steps: The optimizer steps at which to evaluate.
        every_n_steps: The evaluation interval, as an alternative to `steps`.
        max_overhead: The fraction of the run's time that evaluation may take, as an alternative to both. With none of
            the three, it evaluates at 24 evenly spaced steps, or every 500 if the run's length is unknown.
        model: An attribute path or a function of the LightningModule that gives the language model. By default it is
            detected.
        dirpath: The output directory. Results are stored in its `evaluations/<run id>/`. By default the logger's
            directory, else the Trainer's root.
        on_result: Called on rank 0 with the step and the results by task name. An exception in it ends the run.
        averaged: Evaluate the weights of Lightning's `WeightAveraging` (EMA or SWA) instead of the raw ones. A
            schedule-free optimizer's evaluation weights are always used.
        grading_deadline: The timeout in seconds for background grades at the end of the run.
        max_length: The maximum input length. By default the length of packed training batches, else the model's.
        bos: Whether to prepend the BOS token. By default as the tokenizer does.
        way: The backend: "native", "hooked" or "plain". By default it is selected automatically.
    """

    STATE_NAME = "BenchmarkCallback"

    def __init__(
        self,
        tokenizer: Any,
        tasks: Sequence[Task] | None = None,
        *,
        steps: Sequence[int] | None = None,
        every_n_steps: int | None = None,
        max_overhead: float | None = None,
        model: str | Callable[[Any], Any] | None = None,
        dirpath: str | Path | None = None,
        on_result: Callable[[int, dict[str, Result]], Any] | None = None,
        averaged: bool = False,
        grading_deadline: float = DEFAULT_GRADING_TIMEOUT,
        max_length: int | None = None,
        bos: bool | None = None,
        way: str | None = None,
    ) -> None:
        if "://" in str(dirpath):
            raise SetupError(f"dirpath must be a local directory, got {dirpath}.")
        self.tasks = validate_tasks(create_built_in_tasks() if tasks is None else tasks)
        #: Replaced at the start of each `fit`.
        self.session = EvaluationSession(self.tasks, EvaluationSchedule(steps, every_n_steps, max_overhead))
        super().__init__(tasks=[task.name for task in self.tasks], **self.session.schedule.arguments)
        self.resolver = ModelResolver(tokenizer, model, {"max_length": max_length, "bos": bos, "way": way})
        self.weights = WeightSelector(averaged)
        self._dirpath = dirpath
        self._on_result = on_result
        self._grading_timeout = grading_deadline
        self._spawn_results = SpawnResultFile()
        self._triggers = monitors.MonitorTriggers()
        self._signals = SignalDeferral()
        self._listeners: list[Callable[[Trainer], None]] = []
        self._is_validating = False
        self._is_evaluation_deferred = False
        self._is_saving_ranked_checkpoint = False
        self._unrecorded_checkpoint_step: int | None = None
        self._scored_update_count: int | None = None

    @property
    def history(self) -> dict[str, dict[int, Estimate]]:
        """Each tag's estimates by step, on rank 0."""
        return self._get_session_with_results().history.get_estimates()

    @property
    def verdicts(self) -> dict[str, Verdict]:
        """Each tag's current verdict, on rank 0."""
        return self._get_session_with_results().history.compute_verdicts()

    @property
    def folder(self) -> Path | None:
        """The run directory, on rank 0."""
        store = self._get_session_with_results().writer.store
        return None if store is None else store.folder

    @property
    def run_id(self) -> str | None:
        """The name of the run directory, once training has started."""
        return self.session.run_id

    def get_priority(self, trainer: Trainer) -> Priority:
        return Priority.RAW_EVALUATION if self.weights.get_averager(trainer) is None else Priority.AVERAGED_EVALUATION

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit":
            trainer_info.validate_strategy(trainer)
            validate_tasks(get_all_tasks(trainer))
            self._triggers = monitors.configure_monitors(trainer, self.tasks, self.weights)
            self._is_evaluation_deferred = False
            self._scored_update_count = None

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":
            return
        if UNSCORED_WEIGHTS_KEY in checkpoint:  # An averaging callback expects to load what it saved.
            checkpoint["state_dict"] = checkpoint.pop(UNSCORED_WEIGHTS_KEY)
        # Matched by task name, not by `state_key`, so that a resume may change tasks, schedules and callbacks.
        names = {task.name for task in self.tasks}
        states = [
            state
            for state in checkpoint["callbacks"].values()
            if isinstance(state, Mapping) and "evalcallbacks" in state
        ]
        task_states = {name: task for state in states for name, task in state["tasks"].items() if name in names}
        closest = max(states, key=lambda state: len(names & state["tasks"].keys()), default=None)
        self.session.load_state_dict({**closest, "tasks": task_states} if closest else {})

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.weights.validate(trainer)
        self.session = EvaluationSession(
            self.tasks,
            self.session.schedule,
            on_result=self._on_result,
            state=self.session.state_dict(),
            weights_kind=self.weights.get_kind(trainer),
        )
        self.session.writer.set_loggers(trainer.loggers)
        if trainer.is_global_zero and self is get_benchmarks(trainer)[0]:
            tags = [get_main_tag(task) for task in get_all_tasks(trainer)]
            self.session.writer.register_hparams(tags, compat.get_hyperparameters(trainer))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        state = self._get_resume_state(trainer)
        self.session.load_state_dict(state)
        self.session.claim_run(
            Path(self._dirpath or get_output_directory(trainer)).absolute() / "evaluations",
            trainer.global_step,
            lambda compute: trainer.strategy.broadcast(compute() if trainer.is_global_zero else None),
            checkpoint_path=trainer.ckpt_path,
            peers=[benchmark.session for benchmark in get_benchmarks(trainer)],
        )
        self.resolver.load_state_dict(trainer, state["batches"])
        self._install_overrides(trainer)
        # A new run waits for its first batch, from which `max_length` and the batch size are inferred.
        if state["batches"]:
            self._start_session(trainer)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if not self.session.is_running:
            self.resolver.inspect_first_batch(trainer, batch)
            self._start_session(trainer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.resolver.batch_statistics.count_tokens(batch)
        if not (session := self.session).is_running:
            return
        self._record_checkpoint()
        # Logging here overlaps with the step that the device is still running.
        if (pending_write := session.writer.pending_write) is not None and pending_write.future.done():
            session.flush()
        step = trainer.global_step
        if self._triggers.intervals and any(step % interval == 0 for interval in self._triggers.intervals):
            self.evaluate(trainer)
        elif session.is_due(step):
            if self.weights.is_update_pending(trainer):
                self._is_evaluation_deferred = True
            else:
                self.evaluate(trainer)
        elif session.has_pending_grades and session.poll_grades():
            monitors.publish_scores(trainer, session.latest_values)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Before the checkpoint that Lightning saves here, so that it includes the last evaluation.
        if self._triggers.after_epochs or self._is_evaluation_deferred or compat.is_last_epoch(trainer):
            self._evaluate_and_notify(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start_session(trainer)
        self._evaluate_and_notify(trainer)
        with self._signals.defer():
            timeout = 0.0 if trainer_info.is_dev_run(trainer) else self._grading_timeout
            self.session.finish(trainer.global_step, timeout, compat.get_hyperparameters(trainer))
        monitors.publish_scores(trainer, self.session.latest_values)
        self._close_session()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        # Recorded at the next hook, because the process may be killed before the file is written.
        if self.session.is_running and not self._is_saving_ranked_checkpoint:
            self._unrecorded_checkpoint_step = trainer.global_step

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning skips the training hooks for a checkpoint of the last step, whose grades may still be pending.
        if self.run_id is not None or not self.session.state_dict() or trainer.global_step == 0:
            return
        if trainer.strategy.broadcast(bool(self.session.state_dict().get("moments"))):
            self.on_train_start(trainer, pl_module)
            self.on_train_end(trainer, pl_module)
        else:
            self.session.load_saved_curves()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._spawn_results.send(trainer, self.session.export_results())
            # A run that ends on `max_time` is not completed: a resume continues it.
            self._release_run(trainer, None if trainer_info.is_out_of_time(trainer) else trainer.global_step)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close_session()
        self._release_run(trainer, None)

    def state_dict(self) -> dict[str, Any]:
        if not self.session.is_running:
            return self.session.state_dict()
        return {"evalcallbacks": STATE_VERSION, "batches": self.resolver.state_dict()} | self.session.state_dict()

    def evaluate(self, trainer: Trainer) -> None:
        """Evaluate now, unless this step was already evaluated. Call it on every rank, between two steps.

        During a validation other weights may be swapped in, so the evaluation is deferred until it ends.

        Args:
            trainer: The trainer that is running `fit`.
        """
        self._is_evaluation_deferred = self._is_validating
        if self._is_validating:
            return
        self._start_session(trainer)
        session = self.session
        step = trainer.global_step
        if trainer_info.is_dev_run(trainer) and session.last_evaluated_step >= 0:
            return
        update_count = self.weights.get_update_count(trainer)
        if session.last_evaluated_step == step:
            if self._scored_update_count not in (None, update_count):
                monitors.invalidate_scores(trainer, self.tasks)
            return
        session.set_last_step(trainer_info.get_last_step(trainer))
        if not self.weights.has_weights_to_score(trainer):
            session.skip_evaluation(step)
            monitors.invalidate_scores(trainer, self.tasks)
            return
        learning_rate = trainer_info.get_learning_rate(trainer)
        with self._signals.defer():
            token_count = self.resolver.synchronize_batches(session.evaluator.lm)
            with self.weights.use_for_evaluation(trainer):
                session.evaluate(step, token_count, learning_rate)
            if self._on_result is not None:  # It ran on rank 0 only, and may have requested a stop.
                trainer.should_stop = any(session.evaluator.ranks.all_gather(trainer.should_stop))
        self._scored_update_count = update_count
        monitors.publish_scores(trainer, session.latest_values)
        if session.last_evaluated_step == step:
            if self._triggers.needs_grades:
                self.wait_for_grades(trainer)
        elif self._signals.was_requeued and not trainer.received_sigterm:
            self.evaluate(trainer)  # Lightning continues training until SLURM ends the job.
        else:
            monitors.invalidate_scores(trainer, self.tasks)

    def wait_for_grades(self, trainer: Trainer) -> None:
        """Block until background grading is done, or `grading_deadline` seconds pass. Call it on every rank.

        Args:
            trainer: The trainer that is running `fit`.
        """
        if self.session.is_running:
            with self._signals.defer():
                self.session.wait_for_grades(self._grading_timeout)
            monitors.publish_scores(trainer, self.session.latest_values)

    def add_listener(self, listener: Callable[[Trainer], None]) -> None:
        """In this `fit`, call `listener` after each evaluation that another callback may follow with a weight swap."""
        self._listeners.append(listener)

    @contextmanager
    def use_scored_weights(self, trainer: Trainer, *, weights_only: bool) -> Iterator[None]:
        """Make a checkpoint that is saved in this block hold the scored weights. Enter it on every rank."""
        with (
            self._signals.defer(),
            self.weights.use_for_checkpoint(trainer, weights_only=weights_only),
            override_attribute(self, "_is_saving_ranked_checkpoint", True),
        ):
            yield

    def _get_session_with_results(self) -> EvaluationSession:
        if exported := self._spawn_results.receive():
            self.session.import_results(exported)
        return self.session

    def _get_resume_state(self, trainer: Trainer) -> dict[str, Any]:
        state = self.session.state_dict()
        if trainer.global_step == 0:
            # A checkpoint of step 0 continues its run, with no results. Any other state is that of an earlier run.
            is_resume = trainer.ckpt_path is not None and state.get("evaluated", 0) <= 0
            state = {key: state[key] for key in ("run_id", "attempt", "folder") if is_resume and key in state}
        if trainer_info.is_dev_run(trainer):
            state = state | {"run_id": None}
        if self.session.weights_kind == "averaged" and not self.weights.averaged:
            # Version 0.1 does not save the kind, and scores a schedule-free optimizer's raw weights.
            state = state | {
                "tasks": {name: {"weights": "raw"} | task for name, task in state.get("tasks", {}).items()}
            }
        return {"evalcallbacks": STATE_VERSION, "batches": {}} | state

    def _start_session(self, trainer: Trainer) -> None:
        if (session := self.session).is_running:
            return
        session.set_last_step(trainer_info.get_last_step(trainer))
        with preserve_rng_state():
            lm = self.resolver.create_language_model(trainer)
            signals = SignalDeferral(trainer, lm.ranks)
            evaluator = Evaluator(lm, self.tasks, signals.is_interrupted)
            session.start(evaluator, trainer.global_step, dry_run=trainer_info.is_dev_run(trainer))
            self._signals = signals
            with log_and_suppress_errors("The hyperparameters could not be stored"):
                hyperparameters = filter_hyperparameters(compat.get_hyperparameters(trainer))
                session.update_run_metadata({"weights": session.weights_kind, "hyperparameters": hyperparameters})
        monitors.publish_scores(trainer, session.latest_values)
        if session.is_due(trainer.global_step):
            self.evaluate(trainer)

    def _close_session(self) -> None:
        """Keep the state for a later checkpoint or `fit`, and free the engine's memory and threads."""
        with log_and_suppress_errors("The benchmark state could not be kept"):  # It may be on a failed device.
            self.session.load_state_dict(self.state_dict())
        self.session.release_model()
        self._signals = SignalDeferral()

    def _record_checkpoint(self) -> None:
        if self._unrecorded_checkpoint_step is not None:
            self.session.record_checkpoint(self._unrecorded_checkpoint_step)
            self._unrecorded_checkpoint_step = None

    def _release_run(self, trainer: Trainer, end_step: int | None) -> None:
        self._record_checkpoint()
        _overrides.pop(trainer, ExitStack()).close()
        self._listeners = []
        self.session.release_run(end_step)

    def _evaluate_and_notify(self, trainer: Trainer) -> None:
        self.evaluate(trainer)
        for listener in self._listeners:
            listener(trainer)

    def _install_overrides(self, trainer: Trainer) -> None:
        """A module may swap weights before the first callback hook of a validation, and back after the last."""
        stack = _overrides.setdefault(trainer, ExitStack())
        loop = trainer.fit_loop.epoch_loop.val_loop
        stack.enter_context(override_attribute(loop, "run", partial(self._run_validation, trainer, loop.run)))
        for checkpointer in monitors.find_monitors(trainer, self.tasks, "ModelCheckpoint"):
            wrapper = partial(self._save_ranked_checkpoint, checkpointer.save_weights_only)
            stack.enter_context(compat.wrap_top_k_save(checkpointer, wrapper))

    def _run_validation(self, trainer: Trainer, run_validation: Callable[[], Any]) -> Any:
        if self.session.is_running and (self._triggers.after_epochs or trainer.should_stop):
            all_monitors = monitors.find_monitors(trainer, self.tasks)
            is_checked = any(compat.is_checked_after_validation(trainer, monitor) for monitor in all_monitors)
            if is_checked or not self.weights.is_update_pending(trainer):
                self._evaluate_and_notify(trainer)
        checkpointers = monitors.find_monitors(trainer, self.tasks, "ModelCheckpoint")
        with ExitStack() as stack:
            stack.enter_context(override_attribute(self, "_is_validating", True))
            for checkpointer in checkpointers:  # They run below, once the module has swapped its weights back.
                stack.enter_context(override_attribute(checkpointer, "on_validation_end", None))
            outputs = run_validation()
        if self._is_evaluation_deferred and not self.weights.is_update_pending(trainer):
            self._evaluate_and_notify(trainer)
        for checkpointer in checkpointers:
            checkpointer.on_validation_end(trainer, trainer.lightning_module)
        return outputs

    def _save_ranked_checkpoint(
        self, weights_only: bool, save: Callable[..., None], trainer: Trainer, *args: Any
    ) -> None:
        with self.use_scored_weights(trainer, weights_only=weights_only):
            save(trainer, *args)


def get_benchmarks(trainer: Trainer) -> list[BenchmarkCallback]:
    """Return the trainer's benchmark callbacks."""
    return [callback for callback in trainer_info.get_callbacks(trainer) if isinstance(callback, BenchmarkCallback)]


def get_all_tasks(trainer: Trainer) -> list[Task]:
    """Return the tasks of all of the trainer's benchmark callbacks."""
    return [task for benchmark in get_benchmarks(trainer) for task in benchmark.tasks]
