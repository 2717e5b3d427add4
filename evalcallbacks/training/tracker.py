"""`Tracker`: the adapter between an `EvaluationSession` and a plain PyTorch or Fabric training loop."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from evalcallbacks.engine.language_model import LanguageModel
from evalcallbacks.engine.model.unwrapping import broadcast_from_rank_zero, build_execution_context, unwrap_model
from evalcallbacks.errors import SetupError, validate_int
from evalcallbacks.evaluation.runner import validate_tasks
from evalcallbacks.loggers.tensorboard import create_tensorboard_logger
from evalcallbacks.schema import Estimate
from evalcallbacks.stats.saturation.verdict import DEFAULT_MIN_GAIN, Verdict
from evalcallbacks.tasks.base import Task
from evalcallbacks.tasks.registry import create_built_in_tasks
from evalcallbacks.training import policies
from evalcallbacks.training.evaluator import Evaluator
from evalcallbacks.training.schedule import EvaluationSchedule
from evalcallbacks.training.schedule_free import is_schedule_free, use_evaluation_point
from evalcallbacks.training.session import DEFAULT_GRADING_TIMEOUT, EvaluationSession, ResultCallback


class Tracker:
    """Evaluates on entering a `with` block, in `update` at each scheduled step, and on leaving the block.

    In a process group, every rank makes the same calls, and rank 0 holds the results.

    Args:
        model: The language model, unwrapped or wrapped by DDP, FSDP or Fabric.
        tokenizer: As for `evaluate`.
        tasks: The tasks to run. By default the three built-in ones.
        last_step: The run's last step (`max_steps`), if it is known.
        steps: The optimizer steps at which to evaluate.
        every_n_steps: The evaluation interval, as an alternative to `steps`.
        max_overhead: The fraction of the run's time that evaluation may take, as an alternative to both. With none of
            the three, it evaluates at 24 evenly spaced steps.
        dirpath: The output directory. Results are stored in its `evaluations/<run id>/`.
        loggers: Lightning or Fabric loggers. By default Fabric's, else a TensorBoard logger in the run directory.
        fabric: The `Fabric` that set up the model, for its precision and loggers.
        state: What `state_dict` returned, to resume a run.
        on_result: Called on rank 0 with the step and the results by task name.
        min_gain: The smallest gain that is worth training for (Lightning's `min_delta`).
        grading_deadline: The timeout in seconds for background grades at the end of the run.
        max_length: The maximum input length. By default the model's, with perplexity windows of up to 1,024 tokens.
        bos: Whether to prepend the BOS token, or which token to prepend. By default as the tokenizer does.
        way: The backend: "native", "hooked" or "plain". By default it is selected automatically.
    """

    def __init__(
        self,
        model: nn.Module,
        tokenizer: Any,
        tasks: Sequence[Task] | None = None,
        *,
        last_step: int | None = None,
        steps: Sequence[int] | None = None,
        every_n_steps: int | None = None,
        max_overhead: float | None = None,
        dirpath: str | Path = ".",
        loggers: Sequence[Any] | None = None,
        fabric: Any = None,
        state: Mapping[str, Any] | None = None,
        on_result: ResultCallback | None = None,
        min_gain: float = DEFAULT_MIN_GAIN,
        grading_deadline: float = DEFAULT_GRADING_TIMEOUT,
        max_length: int | None = None,
        bos: bool | int | str | None = None,
        way: str | None = None,
    ) -> None:
        tasks = validate_tasks(create_built_in_tasks() if tasks is None else tasks)
        schedule = EvaluationSchedule(steps, every_n_steps, max_overhead)
        policies.validate_min_gain(min_gain)
        if last_step is not None:
            validate_int("last_step", last_step, 1)
        # Fabric's wrapper casts every logit. This layer cannot import `compat`, but its test covers the attribute.
        root = self._model = getattr(model, "_forward_module", model)
        context = build_execution_context(root, *((fabric.autocast, fabric.device) if fabric else ()))
        lm = LanguageModel(
            unwrap_model(root), tokenizer, max_length=max_length, bos=bos, way=way, execution_context=context
        )
        self._evaluator = Evaluator(lm, tasks)
        self._broadcast = partial(broadcast_from_rank_zero, context.ranks)
        self._grading_timeout = grading_deadline
        self._step: int = self._broadcast(lambda: state["step"] if state else 0)
        self._tokens: int | None = state["tokens"] if state else None
        self._learning_rate: float | None = None
        self._optimizers: list[Optimizer] = []
        self._session = EvaluationSession(
            tasks, schedule, last_step=last_step, min_gain=min_gain, on_result=on_result, state=state
        )
        parent_directory = Path(dirpath) / "evaluations"
        #: The run directory.
        self.folder = parent_directory / self._session.claim_run(parent_directory, self._step, self._broadcast)
        self._default_logger = None
        if loggers is None and not (loggers := fabric.loggers if fabric else []):
            self._default_logger = create_tensorboard_logger(self.folder)
            loggers = [self._default_logger]
        self._session.writer.set_loggers(loggers)

    def __enter__(self) -> Self:
        self._start_step = self._step
        # A schedule-free optimizer identifies itself in its first step.
        self._optimizer_hook = register_optimizer_step_post_hook(self._register_optimizer)
        try:
            self._session.start(self._evaluator, self._step)
            self.update(self._step, tokens=self._tokens)
        except BaseException:
            self._close()
            raise
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        try:
            if exception_type is None:
                self._evaluate()
                self._session.finish(self._step, self._grading_timeout, {})
                self._session.release_run(end_step=self._step)
        finally:
            self._close()
            if self._default_logger is not None:
                self._default_logger.finalize("failed" if exception_type else "success")

    def update(self, step: int, *, tokens: int | None = None, learning_rate: float | None = None) -> bool:
        """Evaluate if that is due, and return whether it was. Call it after each optimizer step.

        Args:
            step: The number of completed optimizer steps.
            tokens: The number of tokens trained on so far, stored with the results.
            learning_rate: The current learning rate, stored with the results and used by the verdicts.
        """
        if not self._session.is_running:
            raise SetupError("Call `update` inside `with Tracker(...) as tracker:`. The block opens the run's store.")
        self._step = step
        self._tokens = tokens
        self._learning_rate = learning_rate
        if step != self._start_step:
            self._optimizer_hook.remove()
        if self._session.is_due(step):
            self._evaluate()
            return True
        if self._session.has_pending_grades:
            self._session.poll_grades()
        return False

    def plateau(self, monitor: str | Sequence[str] | None = None, *, cooldown: float = 0.1) -> str | None:
        """Return the reason to stop early under the policy of `PlateauStopping`, or None. Call it on every rank.

        Args:
            monitor: The tags to monitor. By default the main metric of each task.
            cooldown: The fraction of the completed steps for which the loop continues after a plateau.
        """
        history = self._session.history
        tasks = self._evaluator.tasks
        policy = policies.PlateauPolicy(policies.parse_monitor(monitor), history.min_gain, cooldown)
        policies.validate_tags("Tracker.plateau", policies.get_monitored_tags(tasks, policy.monitor), tasks)
        if not policy.can_stop(int(self._step), history.last_step):
            return None
        return self._broadcast(lambda: policy.find_stop_reason(tasks, history.curves, history.last_step))

    @property
    def history(self) -> dict[str, dict[int, Estimate]]:
        """Each tag's estimates by step."""
        return self._session.history.get_estimates()

    @property
    def verdicts(self) -> dict[str, Verdict]:
        """Each tag's current verdict."""
        return self._session.history.compute_verdicts()

    def state_dict(self) -> dict[str, Any]:
        """Return plain data to save with the weights, on rank 0."""
        state = self._session.state_dict() | {"step": self._step, "tokens": self._tokens}
        self._session.record_checkpoint(self._step)
        return state

    def _register_optimizer(self, optimizer: Optimizer, *_: Any) -> None:
        if is_schedule_free(optimizer) and optimizer not in self._optimizers:
            model_ids = set(map(id, self._model.parameters()))
            if any(id(parameter) in model_ids for group in optimizer.param_groups for parameter in group["params"]):
                self._optimizers.append(optimizer)

    def _evaluate(self) -> None:
        with use_evaluation_point(self._optimizers, self._model):
            self._session.evaluate(self._step, self._tokens, self._learning_rate)
        self._session.flush()  # The loop may read the store next, or never call `update` again.

    def _close(self) -> None:
        self._optimizer_hook.remove()
        self._session.close()
        self._session.release_run()
