"""The LightningModule of the reference GPT.

The learning rate and the dropout seed are functions of the step, so a resumed run reproduces an uninterrupted run.
"""

import logging
import math
import warnings
from typing import Any, Literal, Self

import numpy as np
import torch
from lightning.pytorch import LightningModule
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn import functional as F

from evalcallbacks.errors import SetupError
from evalcallbacks.store.serialization import select_fields
from evalcallbacks.tinylm.model import GPT

LearningRateSchedule = Literal["cosine", "constant", "wsd"]
WSD_DECAY_FRACTION = 0.2  # The final fraction of the run over which "wsd" (warmup, stable, decay) decays to zero.


class TinyLM(LightningModule):
    """The model architecture and the optimizer settings.

    Args:
        tokenizer: The tokenizer as JSON. It is saved in every checkpoint.
        width: Hidden size.
        layers: Number of transformer blocks.
        heads: Attention heads per block.
        block_size: Training sequence length and maximum context length, in tokens.
        dropout: Dropout probability of the attention and MLP outputs.
        learning_rate: Peak learning rate of AdamW.
        embedding_boost: Learning rate multiplier of the embedding, because most tokens occur in few batches.
        schedule: Learning rate schedule after warmup. wsd is constant, then decays to zero over the last 20 percent.
        warmup_steps: Steps of linear learning rate warmup.
        weight_decay: AdamW weight decay, applied to matrices only.
        max_gradient_norm: Gradients are clipped to this norm.
        seed: Seed of the dropout masks.
    """

    def __init__(
        self,
        tokenizer: str,
        width: int = 64,
        layers: int = 2,
        heads: int = 4,
        block_size: int = 64,
        dropout: float = 0.0,
        learning_rate: float = 2e-3,
        embedding_boost: float = 10.0,
        schedule: LearningRateSchedule = "wsd",
        warmup_steps: int = 50,
        weight_decay: float = 0.1,
        max_gradient_norm: float = 1.0,
        seed: int = 0,
    ) -> None:
        super().__init__()
        for name, value, is_valid, constraint in (
            ("dropout", dropout, 0 <= dropout < 1, "in [0, 1)"),
            ("learning_rate", learning_rate, 0 < learning_rate < math.inf, "finite and > 0"),
            ("embedding_boost", embedding_boost, 0 < embedding_boost < math.inf, "finite and > 0"),
            ("warmup_steps", warmup_steps, warmup_steps >= 0, ">= 0"),
            ("weight_decay", weight_decay, 0 <= weight_decay < math.inf, "finite and >= 0"),
            ("max_gradient_norm", max_gradient_norm, max_gradient_norm > 0, "> 0"),
        ):
            if not is_valid:
                raise SetupError(f"model.{name} must be {constraint}, got {value}.")
        self.save_hyperparameters(ignore="tokenizer")
        self.tokenizer = Tokenizer.from_str(tokenizer)
        self.gpt = GPT(self.tokenizer.get_vocab_size(), width, layers, heads, block_size, dropout)

    @classmethod
    def from_checkpoint(cls, checkpoint: dict[str, Any]) -> Self:
        """Build the module from a loaded checkpoint. Unknown hyperparameters are ignored."""
        module = cls(**select_fields(cls, checkpoint[cls.CHECKPOINT_HYPER_PARAMS_KEY]))
        module.load_state_dict(checkpoint["state_dict"])
        return module

    def validate_architecture(self, checkpoint: dict[str, Any]) -> None:
        """Raise `SetupError` if `width`, `layers` or `heads` differs from the value in `checkpoint`."""
        for name in ("width", "layers", "heads"):
            if (saved_value := checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY][name]) != self.hparams[name]:
                mismatch = f"model.{name} is {self.hparams[name]}, but the checkpoint's is {saved_value}"
                raise SetupError(f"{mismatch}. Pass --model.{name} {saved_value}, or start a new run.")

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        inputs, targets = batch
        if self.hparams["dropout"]:
            seed_key = [self.hparams["seed"], self.global_step, batch_idx % self.trainer.accumulate_grad_batches]
            seed = int(np.random.SeedSequence([*seed_key, self.global_rank]).generate_state(1)[0])
            # torch.manual_seed also records a stack trace for each uninitialized device type.
            (torch.cuda.manual_seed if inputs.is_cuda else torch.manual_seed)(seed)
        loss = F.cross_entropy(self.gpt(inputs).flatten(0, 1).float(), targets.flatten())
        # Logging a float or a progress bar metric would synchronize with the device, so log a CPU tensor.
        learning_rate = torch.tensor(self.trainer.optimizers[0].param_groups[0]["lr"])
        self.log_dict({"train/loss": loss, "train/learning_rate": learning_rate})
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        matrices = [weight for weight in self.gpt.blocks.parameters() if weight.dim() > 1]
        norm_weights = [weight for weight in self.parameters() if weight.dim() == 1]
        groups: list[dict[str, Any]] = [
            {"params": matrices},
            {"params": [self.gpt.embedding.weight]},
            {"params": norm_weights, "weight_decay": 0.0},
        ]
        # The fused kernel would unscale fp16 gradients only after they have been clipped.
        return torch.optim.AdamW(groups, lr=0.0, betas=(0.9, 0.95), fused=self.trainer.precision != "16-mixed")

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        """Set the learning rates. A scheduler's saved state would override the config of a resumed run."""
        hparams = self.hparams
        matrices, embedding, norm_weights = self.trainer.optimizers[0].param_groups
        factor = compute_lr_factor(
            hparams["schedule"], self.global_step, hparams["warmup_steps"], self.trainer.max_steps
        )
        matrices["lr"] = norm_weights["lr"] = hparams["learning_rate"] * factor
        embedding["lr"] = matrices["lr"] * hparams["embedding_boost"]
        matrices["weight_decay"] = embedding["weight_decay"] = hparams["weight_decay"]

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        # Lightning's gradient_clip_val does not support a fused optimizer under mixed precision.
        torch.nn.utils.clip_grad_norm_(self.parameters(), self.hparams["max_gradient_norm"])

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY] = {**self.hparams, "tokenizer": self.tokenizer.to_str()}
        checkpoint["precision"] = self.trainer.precision

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Rewind to the last optimizer step, because partially accumulated gradients are not saved."""
        if self._trainer is None:
            return
        loop = checkpoint["loops"]["fit_loop"]
        step = checkpoint["global_step"]
        for counts in (loop["epoch_loop.batch_progress"]["total"], loop["epoch_loop.batch_progress"]["current"]):
            counts.update(dict.fromkeys(counts, step * self.trainer.accumulate_grad_batches))
        loop["epoch_loop.state_dict"]["_batches_that_stepped"] = step


def compute_lr_factor(schedule: LearningRateSchedule, step: int, warmup_steps: int, max_steps: int) -> float:
    """Return the fraction of the peak learning rate for the update with zero-based index `step`.

    >>> [round(compute_lr_factor("wsd", step, warmup_steps=10, max_steps=100), 2) for step in (0, 9, 80, 90)]
    [0.1, 1.0, 1.0, 0.5]
    """
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    if schedule == "cosine":
        return (1 + math.cos(math.pi * (step - warmup_steps) / (max_steps - warmup_steps))) / 2
    if schedule == "wsd":
        return min(1.0, (max_steps - step) / (WSD_DECAY_FRACTION * max_steps))
    return 1.0


def select_precision(accelerator: object) -> Literal["bf16-mixed", "16-mixed", "32-true"]:
    """Return the default precision: mixed on CUDA, with bf16 where the device supports it, and fp32 elsewhere."""
    if accelerator not in ("auto", "gpu", "cuda") or not torch.cuda.is_available():
        return "32-true"
    return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"


def silence_lightning() -> None:
    """Suppress Lightning's INFO logs and a deprecation warning that its own code triggers."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", message=".*LeafSpec.*")
