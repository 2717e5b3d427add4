"""`ModelResolver`: finds the language model, its tokenizer and its `max_length` in a `Trainer`."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import nn

from evalcallbacks.engine.language_model import LanguageModel
from evalcallbacks.engine.model.unwrapping import build_execution_context
from evalcallbacks.errors import SetupError
from evalcallbacks.integrations.lightning.compat import get_prefetched_batches
from evalcallbacks.training.batch_statistics import BatchStatistics
from evalcallbacks.training.example_lengths import read_example_lengths
from evalcallbacks.training.sequence_length import LengthSample, choose_limit, restore_limit
from evalcallbacks.utils.console import log_and_suppress_errors


@dataclass
class ModelResolver:
    """Creates a `LanguageModel` from the arguments of `BenchmarkCallback` and the training batches."""

    tokenizer: Any
    model: str | Callable[[Any], Any] | None
    engine_options: dict[str, Any]
    batch_statistics: BatchStatistics = field(default_factory=BatchStatistics)
    _saved_state: Mapping[str, Any] = field(default_factory=dict)
    _length_sample: LengthSample | None = None
    _length_state: dict[str, Any] = field(default_factory=dict)

    def state_dict(self) -> dict[str, Any]:
        """Return the batch statistics and the inferred length limit, for a checkpoint."""
        return self.batch_statistics.state_dict() | self._length_state

    def load_state_dict(self, trainer: Trainer, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned. `state` is empty for a new run."""
        replica_count = (trainer.distributed_sampler_kwargs or {}).get("num_replicas", 1)
        self.batch_statistics = BatchStatistics(int(replica_count), state)
        self._saved_state = state
        self._length_sample = None

    def inspect_first_batch(self, trainer: Trainer, batch: Any) -> None:
        """Sample the sequence lengths of the training data."""
        if (first_batch := self.batch_statistics.measure_batch(batch)) is None or not first_batch.ids.numel():
            return
        prefetched = filter(None, map(self.batch_statistics.measure_batch, get_prefetched_batches(trainer)))
        example_lengths = []
        with log_and_suppress_errors("The lengths of the training examples could not be read"):
            example_lengths = read_example_lengths(trainer.train_dataloader, first_batch)
        self._length_sample = LengthSample.from_batches([first_batch, *prefetched], example_lengths)

    def create_language_model(self, trainer: Trainer) -> LanguageModel:
        """Create the engine for the trainer's model, precision and process group. Call it on every rank."""
        module = trainer.lightning_module
        assert trainer.strategy.model is not None
        context = build_execution_context(
            trainer.strategy.model,
            trainer.precision_plugin.forward_context,
            module.device,
            local_only=trainer.world_size == 1,
        )
        model = _find_model(module, self.model)
        lm = LanguageModel(
            model, _find_tokenizer(trainer, self.tokenizer), execution_context=context, **self.engine_options
        )
        is_explicit = self.engine_options["max_length"] is not None
        capacity = None if is_explicit else lm.max_length
        if self._saved_state:
            limit = restore_limit(self._saved_state, capacity)
        else:
            limit = choose_limit(list(filter(None, lm.ranks.all_gather(self._length_sample))), capacity)
        if not is_explicit and limit.max_length is not None:
            lm.max_length = limit.max_length
        self._length_state = {
            "limits": [] if lm.max_length is None else [lm.max_length],
            "length_limit": {"max_length": limit.max_length, "capacity": limit.capacity},
        }
        self.synchronize_batches(lm)
        return lm

    def synchronize_batches(self, lm: LanguageModel) -> int | None:
        """Update the engine's token budget, and return the run's token count if it is known. Call it on every rank."""
        self.batch_statistics.synchronize(lm.ranks)
        if not self.batch_statistics.max_batch_tokens:
            return None
        # A forward pass without gradients over as many tokens as a training batch needs less memory than its step.
        lm.token_budget = self.batch_statistics.max_batch_tokens
        return self.batch_statistics.tokens


def _find_model(module: LightningModule, model: str | Callable[[Any], Any] | None) -> nn.Module:
    if model is None or isinstance(model, nn.Module):
        return module if model is None else model
    try:
        resolved = attrgetter(model)(module) if isinstance(model, str) else model(module)
    except AttributeError as error:
        children = ", ".join(name for name, _ in module.named_children())
        raise SetupError(f"model={model!r}: {error}. The module's children are: {children}.") from error
    if not isinstance(resolved, nn.Module):
        raise SetupError(f"model={model!r} must resolve to a torch.nn.Module, got {type(resolved).__name__}.")
    return resolved


def _find_tokenizer(trainer: Trainer, tokenizer: Any) -> Any:
    if not isinstance(tokenizer, str):
        return tokenizer
    for owner in (trainer.lightning_module, getattr(trainer, "datamodule", None), trainer):
        with suppress(AttributeError):
            if (resolved := attrgetter(tokenizer)(owner)) is not None:
                return resolved
    if not Path(tokenizer).exists():
        raise SetupError(
            f"tokenizer={tokenizer!r} is neither a file nor an attribute of the module or datamodule. "
            "Pass a file path, an attribute path or the tokenizer object."
        )
    return tokenizer
