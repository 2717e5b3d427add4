"""A run ends in the same state, bit for bit, with and without `BenchmarkCallback`."""

import copy
import pickle
import random

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.lightning_runs import (
    Module,
    RandomStateConsumer,
    StepActionCallback,
    ValidatedModule,
    build_callback,
    build_gpt,
    build_real_tasks,
    build_token_windows,
    fit,
    get_curve_values,
)
from tests.support.tiny_models import CustomGPT, build_seeded


class StochasticModule(Module):
    """Training depends on the Python, NumPy and torch RNGs."""

    def __init__(self, model=None):
        super().__init__(model or build_gpt(dropout=0.2))

    def loss(self, batch):
        return super().loss(batch) * (1 + random.random() + np.random.rand())


class PartlyFrozenModule(StochasticModule):
    def __init__(self):
        super().__init__(build_gpt(dropout=0.2, layers=2))
        self.gpt.blocks[0].requires_grad_(False).eval()


class ManualOptimizationModule(StochasticModule):
    """One optimizer step every other batch."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        if batch_idx % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()


class TwoOptimizerModule(ManualOptimizationModule):
    def configure_optimizers(self):
        head, *body = reversed(list(self.parameters()))
        return torch.optim.AdamW(body, lr=1e-2), torch.optim.SGD([head], lr=0.1, momentum=0.9)

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()


class GradientCheckpointingGPT(CustomGPT):
    def forward(self, ids):
        hidden_states = self.tokens(ids) + self.positions(torch.arange(ids.shape[1]))
        for block in self.blocks:
            hidden_states = checkpoint(block, hidden_states, use_reentrant=False)
        return self.head(self.norm(hidden_states))


class LazyRotaryGPT(CustomGPT):
    """Builds its rotary table in the first forward pass, which belongs to an evaluation."""

    table = None

    def forward(self, ids):
        if self.table is None:
            self.table = torch.outer(torch.arange(self.block_size), 0.5 ** torch.arange(32)).cos()
        return self.head(self.norm(self.blocks[0](self.tokens(ids) * self.table[: ids.shape[1]])))


class DynamicRotaryGPT(LazyRotaryGPT):
    """Rescales its rotary table to the longest input so far, as dynamic rotary scaling does."""

    def forward(self, ids):
        if self.table is None or len(self.table) < ids.shape[1]:
            self.table = torch.outer(torch.linspace(0, 1, ids.shape[1]), 0.5 ** torch.arange(32)).cos()
        return super().forward(ids)


class ShortSequenceModule(StochasticModule):
    def loss(self, batch):
        return super().loss([part[:, :4] for part in batch])


class BatchNormGPT(CustomGPT):
    """Has running statistics, which a forward pass in training mode would update."""

    def __init__(self):
        super().__init__(layers=1)
        self.running = nn.BatchNorm1d(32)

    def forward(self, ids):
        return self.head(self.blocks[0](self.running(self.tokens(ids).transpose(1, 2)).transpose(1, 2)))


class StatefulLoader:
    """An infinite data loader whose position is checkpointed."""

    def __init__(self):
        self.data = build_token_windows()
        self.position = 0

    def __iter__(self):
        while True:
            self.position += 1
            yield self.data[self.position % 13 : self.position % 13 + 4]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class StreamingModule(StochasticModule):
    def train_dataloader(self):
        return StatefulLoader()


def request_stop(trainer):
    trainer.should_stop = True


# Each scenario: the module factory, the Trainer options, and the expected evaluation steps with every_n_steps=2.
SCENARIOS = {
    "dropout": (StochasticModule, {}, [0, 2, 4, 6]),
    "frozen in eval mode": (PartlyFrozenModule, {}, [0, 2, 4, 6]),
    "running statistics": (lambda: StochasticModule(build_seeded(BatchNormGPT)), {}, [0, 2, 4, 6]),
    "accumulation": (StochasticModule, {"accumulate_grad_batches": 3, "max_steps": 5}, [0, 2, 4, 5]),
    "two optimizers": (TwoOptimizerModule, {"max_epochs": 1}, [0, 2, 4, 6, 8]),
    "manual optimization": (ManualOptimizationModule, {"max_epochs": 3}, [0, 2, 4, 6]),
    "bf16-mixed": (StochasticModule, {"precision": "bf16-mixed"}, [0, 2, 4, 6]),
    "bf16-true": (StochasticModule, {"precision": "bf16-true"}, [0, 2, 4, 6]),
    "gradient checkpointing": (
        lambda: StochasticModule(build_seeded(GradientCheckpointingGPT, dropout=0.2, layers=1)),
        {},
        [0, 2, 4, 6],
    ),
    "rotary table": (lambda: StochasticModule(build_seeded(LazyRotaryGPT, layers=1)), {}, [0, 2, 4, 6]),
    "dynamic rotary table": (lambda: ShortSequenceModule(build_seeded(DynamicRotaryGPT, layers=1)), {}, [0, 2, 4, 6]),
    "validation": (ValidatedModule, {"val_check_interval": 2}, [0, 2, 4, 6]),
    "max_epochs": (StochasticModule, {"max_epochs": 2, "limit_train_batches": 3}, [0, 2, 4, 6]),
    "infinite stateful loader": (StreamingModule, {"max_steps": 5}, [0, 2, 4, 5]),
}


def get_final_state(trainer):
    module = trainer.lightning_module
    return {
        "weights": module.state_dict(),
        "optimizers": [optimizer.state_dict()["state"] for optimizer in trainer.optimizers],
        "modes": [part.training for part in module.modules()],
        "hooks": [len(part._forward_hooks) + len(part._forward_pre_hooks) for part in module.modules()],
        "data": torch.tensor(module.seen),
        "torch": torch.get_rng_state(),
        "python_and_numpy": torch.tensor(list(pickle.dumps((random.getstate(), np.random.get_state())))),
    }


def assert_state_is_preserved(
    directory, build_module, steps, *, build_callbacks=tuple, callback_options=None, ckpt_path=None, **options
):
    expected = copy.deepcopy(
        get_final_state(fit(directory, *build_callbacks(), module=build_module(), ckpt_path=ckpt_path, **options))
    )
    callback = build_callback([*build_real_tasks(), RandomStateConsumer()], every_n_steps=2, **callback_options or {})
    trainer = fit(directory, *build_callbacks(), callback, module=build_module(), ckpt_path=ckpt_path, **options)
    torch.testing.assert_close(get_final_state(trainer), expected, rtol=0, atol=0)
    for tag in ("quiz/bits_per_byte", "tries/pass_rate"):
        assert list(get_curve_values(callback, tag)) == steps
        assert np.isfinite(list(get_curve_values(callback, tag).values())).all()


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_training_is_unchanged_and_evaluations_run_at_optimizer_steps(tmp_path, scenario):
    build_module, options, steps = SCENARIOS[scenario]
    assert_state_is_preserved(tmp_path, build_module, steps, **options)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["plain", "hooked"])
def test_training_is_unchanged_with_each_backend_and_a_logger(tmp_path, backend):
    assert_state_is_preserved(
        tmp_path, StochasticModule, [0, 2, 4, 6], callback_options={"way": backend}, logger=TensorBoardLogger(tmp_path)
    )


def test_a_run_with_max_time_is_unchanged_at_equal_steps(tmp_path):
    assert_state_is_preserved(
        tmp_path,
        StreamingModule,
        [0, 2, 4, 5],
        build_callbacks=lambda: [StepActionCallback(4, request_stop)],
        max_time={"hours": 1},
    )


@pytest.mark.parametrize("averaged", [False, True])
def test_weight_averaging_is_unchanged(tmp_path, averaged):
    callback_options = {"averaged": averaged}
    assert_state_is_preserved(
        tmp_path,
        StochasticModule,
        [0, 2, 4, 6],
        build_callbacks=lambda: [EMAWeightAveraging(decay=0.5)],
        callback_options=callback_options,
    )


@pytest.mark.slow
def test_stochastic_weight_averaging_is_unchanged(tmp_path):
    def build_averaging_callbacks():
        return [StochasticWeightAveraging(1e-2, swa_epoch_start=1)]

    assert_state_is_preserved(
        tmp_path, StochasticModule, [0, 2, 4, 6, 8], build_callbacks=build_averaging_callbacks, max_epochs=2
    )


def test_a_resumed_loader_continues_from_its_saved_position(tmp_path):
    checkpointer = ModelCheckpoint(tmp_path, every_n_train_steps=3)
    fit(tmp_path, checkpointer, module=StreamingModule(), max_steps=3)
    assert_state_is_preserved(
        tmp_path, StreamingModule, [3, 4, 6], ckpt_path=checkpointer.best_model_path, max_epochs=1, max_steps=6
    )


@pytest.mark.slow
@pytest.mark.parametrize("compile_target", ["child", "in place", "module"])
def test_a_compiled_model_is_unchanged_and_not_recompiled(tmp_path, compile_target):
    graph_counts = []

    def count_graphs(graph, inputs):
        graph_counts[-1] += 1
        return graph.forward

    def build_module():
        torch.compiler.reset()
        graph_counts.append(0)
        if compile_target == "child":
            return Module(torch.compile(build_gpt(dropout=0.2), backend=count_graphs))
        module = Module(build_gpt(dropout=0.2))
        if compile_target == "module":
            return torch.compile(module, backend=count_graphs)
        module.gpt.compile(backend=count_graphs)
        return module

    assert_state_is_preserved(tmp_path, build_module, [0, 2, 4, 6])
    assert graph_counts[0] == graph_counts[1] > 0
