"""A small LightningModule, tasks and Trainer for the tests of the callbacks."""

import math
import random

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from evalcallbacks import BenchmarkCallback, Metric, MultipleChoice, PassAtK, Task
from evalcallbacks.store.run_store import RunStore
from tests.support.tiny_models import TEXT, CustomGPT, build_seeded, build_tiny_tokenizer

SEQUENCE_LENGTH = 24
TRAINER_DEFAULTS = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu", "logger": False}


def build_token_windows(count=16):
    ids = torch.tensor(build_tiny_tokenizer().encode(" ".join(TEXT)).ids)
    rows = ids.unfold(0, SEQUENCE_LENGTH + 1, 1)[:count]
    return TensorDataset(rows[:, :-1].clone(), rows[:, 1:].clone())


def build_gpt(**options):
    return build_seeded(CustomGPT, **{"width": 16, "layers": 1, "block_size": 64} | options)


class TrainingMixin:
    """The methods of `Module` as a mixin, usable with both `lightning.pytorch` and `pytorch_lightning`."""

    def __init__(self, model=None, rate=1e-2):
        super().__init__()
        self.gpt = build_gpt() if model is None else model
        self.rate = rate
        self.seen = []

    def loss(self, batch):
        return F.cross_entropy(self.gpt(batch[0]).flatten(0, 1).float(), batch[1].flatten())

    def training_step(self, batch, batch_idx):
        self.seen.append(batch[0][:, :3].tolist())
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(
            [parameter for parameter in self.parameters() if parameter.requires_grad], lr=self.rate
        )

    def train_dataloader(self):
        return DataLoader(build_token_windows(), batch_size=4, shuffle=True)


class Module(TrainingMixin, LightningModule):
    """Trains a tiny GPT on four shuffled batches per epoch."""


class DeterministicModule(Module):
    """Selects the batch by `global_step`, so that a resumed run reproduces an uninterrupted run."""

    def train_dataloader(self):
        self.data = build_token_windows()
        return iter(lambda: self.data[:4], None)

    def training_step(self, batch, batch_idx):
        start = self.global_step % 12
        return self.loss([part.to(self.device) for part in self.data[start : start + 4]])


class ValidatedModule(Module):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss(batch))

    def val_dataloader(self):
        return DataLoader(build_token_windows(2), batch_size=2)

    test_dataloader = val_dataloader


def build_real_tasks(count=5):
    """Return one scoring task and one generation task, both of which call the model."""
    contexts = ["The cat was", "Tom and his dog went to the", "It began to", "He said", "Once upon a", "They played"]
    choices = [" hungry, so", " park", " rain, so she", " thank you", " time", " with a red ball"]
    items = [
        {"context": context, "choices": choices, "answer": index} for index, context in enumerate(contexts[:count])
    ]
    probes = [{"prompt": context, "expect": ["hungry", "park", "rain"]} for context in contexts[:count]]
    return [MultipleChoice(items, name="quiz"), PassAtK(probes, name="tries", k=2, samples=3, max_new_tokens=3)]


def compute_saturating_score(step):
    return 0.1 + 0.7 * (1 - math.exp(-step / 3))


def rise_linearly(step):
    return 0.1 + 0.007 * step


class ScriptedTask(Task):
    """A task whose accuracy is `level(step)`, independent of the model."""

    def __init__(self, name: str = "skill", level=compute_saturating_score, items: int = 200):
        self.name = name
        self.level = level
        self.size = items
        self.metrics = [Metric("accuracy", bounds=(0, 1))]

    def run(self, lm):
        return self.level(lm.step)

    def grade(self, outputs):
        return [{"accuracy": float(item + 0.5 < outputs * self.size)} for item in range(self.size)]

    def fingerprint(self):
        return {"items": self.size}


class RandomStateConsumer(ScriptedTask):
    """Consumes the Python, NumPy and torch RNGs, as a user's `check` may."""

    def grade(self, outputs):
        _ = random.random(), np.random.rand(), torch.rand(1)
        return super().grade(outputs)


class SimulatedCrash(Exception):
    pass


class StepActionCallback(Callback):
    """Calls `action(trainer)` before the batch that follows `step`. The default action raises `SimulatedCrash`."""

    def __init__(self, step, action=None):
        self.step = step
        self.action = action

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.step:
            if self.action is None:
                raise SimulatedCrash
            self.action(trainer)


def build_callback(tasks=None, **options):
    return BenchmarkCallback(build_tiny_tokenizer(), tasks or [ScriptedTask()], **options)


def build_trainer(directory, *callbacks, trainer_class=Trainer, **options):
    has_checkpointer = any("Checkpoint" in type(callback).__name__ for callback in callbacks)
    step_limit = {} if {"max_epochs", "max_time"} & options.keys() else {"max_steps": 6}
    options = TRAINER_DEFAULTS | step_limit | {"enable_checkpointing": has_checkpointer} | options
    return trainer_class(default_root_dir=directory, callbacks=list(callbacks), **options)


def fit(directory, *callbacks, module=None, ckpt_path=None, **options):
    for set_seed in (random.seed, np.random.seed, torch.manual_seed):
        set_seed(0)
    trainer = build_trainer(directory, *callbacks, **options)
    trainer.fit(Module() if module is None else module, ckpt_path=ckpt_path, weights_only=True)
    return trainer


def get_curve_values(callback, tag="skill/accuracy"):
    return {step: estimate.value for step, estimate in callback.history[tag].items()}


def read_stored_curve(directory, task="skill"):
    """Return the stored values of the main metric, by step."""
    records = RunStore(directory).records(task)
    return {record.step: record.result.metrics[record.result.main.name].value for record in records}


def have_equal_weights(left, right):
    return left.keys() == right.keys() and all(torch.equal(left[name], right[name]) for name in left)
