"""Inference of `max_length` and the token count from the training batches."""

import math
import random

import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

from evalcallbacks import ForgettingStopping, MultipleChoice, Perplexity
from evalcallbacks.store.run_store import RunStore
from evalcallbacks.training.batch_statistics import BatchStatistics
from evalcallbacks.training.sequence_length import restore_limit
from tests.support.lightning_runs import (
    Module,
    ScriptedTask,
    build_callback,
    build_gpt,
    build_real_tasks,
    fit,
    get_curve_values,
    have_equal_weights,
    read_stored_curve,
)
from tests.support.tiny_models import TEXT, build_tiny_tokenizer

CAPACITY = 128


class BigramModule(Module):
    def __init__(self, batches):
        vocab_size = build_tiny_tokenizer().get_vocab_size()
        super().__init__(nn.Sequential(nn.Embedding(vocab_size, 4), nn.Linear(4, vocab_size)))
        self.batches = batches

    def train_dataloader(self):
        return torch.utils.data.DataLoader(self.batches, batch_size=None)

    def training_step(self, batch, batch_idx):
        return self.loss((batch["tokens"][:, :-1], batch["tokens"][:, 1:]))


def create_batch(length):
    return {"domain": torch.zeros(4, 2, dtype=torch.long), "tokens": torch.ones(4, length, dtype=torch.long)}


def test_a_leading_label_tensor_is_not_counted_as_token_ids(tmp_path, capsys):
    fit(tmp_path, callback := build_callback(build_real_tasks(), steps=[]), module=BigramModule([create_batch(33)] * 6))
    assert "max_length=32." in capsys.readouterr().out
    assert callback.resolver.batch_statistics.tokens == 6 * 4 * 33


def build_short_and_long_tasks():
    def build_quiz(name, context):
        return MultipleChoice([{"context": context, "choices": [" cat", " dog"], "answer": 0}], name=name)

    return [build_quiz("short", "The"), build_quiz("long", " ".join(TEXT)), Perplexity(TEXT, name="text")]


def get_steps_by_task(callback):
    steps = {task.name: list(get_curve_values(callback, f"{task.name}/bits_per_byte")) for task in callback.tasks}
    assert steps == {name: list(read_stored_curve(callback.folder, name)) for name in steps}
    return steps


def test_a_longer_batch_restarts_no_curve(tmp_path):
    module = BigramModule([create_batch(length) for length in (17, 17, 33, 41)])
    fit(tmp_path, callback := build_callback(build_short_and_long_tasks(), every_n_steps=1), module=module, max_steps=4)
    assert get_steps_by_task(callback) == {name: [0, 1, 2, 3, 4] for name in ("short", "long", "text")}
    assert RunStore(callback.folder).read_run_metadata()["max_length"] == 40


def test_a_resume_keeps_the_length_of_the_first_attempt(tmp_path):
    for last_step, path, length in (2, None, 17), (4, tmp_path / "last.ckpt", 33):
        callback = build_callback(build_short_and_long_tasks(), every_n_steps=1)
        checkpointer = ModelCheckpoint(tmp_path, "last", every_n_train_steps=2)
        fit(
            tmp_path,
            callback,
            checkpointer,
            module=BigramModule([create_batch(length)] * 2),
            max_steps=last_step,
            ckpt_path=path,
        )
    assert get_steps_by_task(callback) == {name: [0, 1, 2, 3, 4] for name in ("short", "long", "text")}


@pytest.mark.parametrize(("first_limit", "second_limit"), [(16, 24), (512, 24), (24, 512)])
def test_a_resume_with_another_max_length_restarts_truncated_tasks(tmp_path, capsys, first_limit, second_limit):
    for last_step, path, limit in (2, None, first_limit), (4, tmp_path / "last.ckpt", second_limit):
        callback = build_callback(build_short_and_long_tasks()[:2], every_n_steps=1, max_length=limit)
        checkpointer = ModelCheckpoint(tmp_path, "last", every_n_train_steps=2)
        fit(
            tmp_path,
            callback,
            checkpointer,
            module=BigramModule([create_batch(17)] * 2),
            max_steps=last_step,
            ckpt_path=path,
        )
    assert get_steps_by_task(callback) == {"short": [0, 1, 2, 3, 4], "long": [3, 4]}
    assert f"long starts a new curve: max_length is {second_limit} against {first_limit}" in capsys.readouterr().out


class AnyBatchModule(LightningModule):
    def __init__(self, loader, capacity=CAPACITY):
        super().__init__()
        self.gpt = build_gpt(block_size=capacity)
        self.loader = loader

    def train_dataloader(self):
        return self.loader

    def training_step(self, batch, batch_idx):
        return self.gpt(tree_leaves(batch)[0]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class RandomCrops(Dataset):
    """Stores documents of many lengths, and samples a crop from its own RNG for every item."""

    def __init__(self):
        self.documents = create_rows(range(40, 60))
        self.generator = random.Random(0)

    def __len__(self):
        return len(self.documents)

    def __getitem__(self, index):
        start = self.generator.randrange(6)
        return self.documents[index][start : start + 32], self.documents[index][start + 1 : start + 33]


class OpaqueDataset(Dataset):
    """Holds its examples where the callback cannot read them."""

    def __init__(self, examples):
        self.get_example = examples.__getitem__
        self.example_count = len(examples)

    def __len__(self):
        return self.example_count

    def __getitem__(self, index):
        return self.get_example(index)


def create_rows(lengths):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(2, 352, (length,), generator=generator) for length in lengths]


def pad_rows(rows, width=0):
    ids = pad_sequence([*rows, torch.zeros(width, dtype=torch.long)], batch_first=True)[:-1]
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def shift_rows(rows):
    ids = pad_sequence(rows, batch_first=True)
    return ids[:, :-1], ids[:, 1:]


def run_on_loader(directory, loader, tasks=None, max_steps=1):
    callback = build_callback(tasks or build_short_and_long_tasks(), steps=[])
    fit(directory, callback, module=AnyBatchModule(loader), max_steps=max_steps)
    return callback


def get_max_length(callback):
    return RunStore(callback.folder).read_run_metadata()["max_length"]


PACKED_LOADERS = {
    "inputs and targets in one tensor": lambda: DataLoader(torch.stack(create_rows([33] * 8)), 4),
    "shifted by collate_fn": lambda: DataLoader(create_rows([33] * 8), 4, collate_fn=shift_rows),
    "mask of ones": lambda: DataLoader(create_rows([32] * 8), 4, collate_fn=pad_rows),
    "short last block": lambda: DataLoader(create_rows([7] + [32] * 19), 1, collate_fn=pad_rows),
    "subset": lambda: DataLoader(Subset(TensorDataset(*shift_rows(create_rows([33] * 8))), [1, 5, 6]), 1),
    "random crops": lambda: DataLoader(RandomCrops(), 4),
    "random crops, batch size 1": lambda: DataLoader(RandomCrops(), 1),
    "stream": lambda: (pad_rows(create_rows([32] * 2)) for _ in range(9)),
}


@pytest.mark.parametrize("name", PACKED_LOADERS)
def test_packed_batches_set_the_limit_below_the_models_capacity(tmp_path, name):
    assert get_max_length(run_on_loader(tmp_path, PACKED_LOADERS[name](), [ScriptedTask()])) == 32


def test_perplexity_is_scored_in_windows_of_the_trained_length(tmp_path):
    text = " ".join(TEXT)
    callback = run_on_loader(tmp_path, PACKED_LOADERS["mask of ones"](), [Perplexity([text], name="text")])
    first_window = RunStore(callback.folder).records()[0].result.items[0]
    ids = torch.tensor([[0, *build_tiny_tokenizer().encode(text).ids[:32]]])
    expected = nn.functional.cross_entropy(build_gpt(block_size=CAPACITY)(ids[:, :-1])[0], ids[0, 1:]).item()
    assert (first_window["tokens"], first_window["perplexity"]) == (32, pytest.approx(math.exp(expected), rel=1e-4))


VARIABLE_LOADERS = {
    "list of batches": lambda rows: DataLoader([pad_rows(rows[:2]), pad_rows(rows[2:])], batch_size=None),
    "batches without a mask": lambda rows: DataLoader([shift_rows(rows[:2]), shift_rows(rows[2:])], batch_size=None),
    "sorted examples": lambda rows: DataLoader(rows, 2, collate_fn=pad_rows),
    "batch size 1": lambda rows: DataLoader(rows, 1),
    "opaque, batch size 1": lambda rows: DataLoader(OpaqueDataset(rows), 1, collate_fn=pad_rows),
    "opaque, padded": lambda rows: DataLoader(OpaqueDataset(rows), 3, collate_fn=pad_rows),
    "opaque, padded without a mask": lambda rows: DataLoader(OpaqueDataset(rows), 3, collate_fn=shift_rows),
    "stream": lambda rows: (pad_rows(rows[start : start + 2]) for start in (0, 2)),
}


@pytest.mark.parametrize("name", VARIABLE_LOADERS)
@pytest.mark.parametrize("lengths", [(9, 9, 33, 33), (33, 33, 9, 9)])
def test_variable_length_batches_keep_the_models_limit_in_any_order(tmp_path, name, lengths):
    callback = run_on_loader(tmp_path, VARIABLE_LOADERS[name](create_rows(lengths)), [ScriptedTask()])
    assert get_max_length(callback) == CAPACITY


class PrefixSum(nn.Module):
    """Makes each position depend on its whole context."""

    def forward(self, hidden_states):
        return hidden_states.cumsum(dim=1)


def test_batch_order_does_not_change_the_scores_of_a_model_without_a_limit(tmp_path):
    scores = []
    for lengths in (9, 33), (33, 9):
        callback = build_callback(build_short_and_long_tasks(), steps=[])
        torch.manual_seed(0)
        module = BigramModule([create_batch(length) for length in lengths])
        module.gpt.insert(1, PrefixSum())
        fit(tmp_path, callback, module=module, max_steps=1)
        scores.append({tag: curve[0].value for tag, curve in callback.history.items()})
    assert scores[0] == scores[1]


def test_forgetting_keeps_its_baseline_when_the_sequence_length_increases(tmp_path):
    class TruncatedTask(ScriptedTask):
        def grade(self, outputs):
            return [row | {"truncated": True} for row in super().grade(outputs)]

    callback = build_callback([TruncatedTask(level=lambda step: float(step < 2))], every_n_steps=1)
    stopper = ForgettingStopping()
    fit(tmp_path, callback, stopper, module=BigramModule([create_batch(9), create_batch(33)] * 4), max_steps=8)
    assert "from 1.000" in stopper.reason


def test_reading_the_lengths_does_not_advance_a_datasets_generator(tmp_path):
    modules = [AnyBatchModule(DataLoader(RandomCrops(), 4)) for _ in range(2)]
    fit(tmp_path, module=modules[0])
    fit(tmp_path, build_callback(), module=modules[1])
    assert have_equal_weights(modules[0].state_dict(), modules[1].state_dict())


@pytest.mark.parametrize(
    ("state", "capacity", "expected"),
    [
        ({"tokens": 330, "longest": 32, "limits": [32]}, 2048, 32),
        ({"tokens": 301, "longest": 32, "limits": [32]}, 2048, None),
        ({"tokens": 320, "longest": 32, "limits": [8, 32]}, 2048, None),
        ({"tokens": 320, "longest": 32, "limits": [8, 32]}, None, 32),
        ({"length_limit": {"max_length": 64, "capacity": 64}}, 128, 128),
        ({"length_limit": {"max_length": 64, "capacity": 128}}, 32, 32),
    ],
)
def test_the_limit_is_restored_from_saved_batch_statistics(state, capacity, expected):
    assert restore_limit(state, capacity).max_length == expected


@pytest.mark.parametrize(
    "convert",
    [
        lambda padded: padded,
        lambda padded: padded | {"attention_mask": padded["attention_mask"].bool()},
        lambda padded: padded | {"attention_mask": padded["attention_mask"] * 3},
        lambda padded: {"text": padded},
        lambda padded: (padded["input_ids"], padded["attention_mask"], padded["input_ids"]),
    ],
    ids=["integer", "boolean", "document ids", "nested", "tuple"],
)
def test_tokens_seen_exclude_padding_across_a_resume(tmp_path, convert):
    loader = [convert(pad_rows(create_rows([5, 11]), width=32))] * 2
    for last_step, path in (2, None), (4, tmp_path / "last.ckpt"):
        callback = build_callback(steps=[3])
        checkpointer = ModelCheckpoint(tmp_path, "last", every_n_train_steps=2)
        module = AnyBatchModule(DataLoader(loader, batch_size=None))
        fit(tmp_path, callback, checkpointer, module=module, max_steps=last_step, ckpt_path=path)
    assert {record.step: record.tokens for record in RunStore(callback.folder).records()} == {0: 0, 2: 32, 3: 48, 4: 64}


def test_a_loss_mask_is_not_treated_as_a_padding_mask():
    ids = torch.stack(create_rows([8, 8]))
    statistics = BatchStatistics()
    statistics.count_tokens((ids, (torch.arange(8) >= 3).long().expand(2, 8)))
    assert statistics.tokens == 16


def test_counting_tokens_reads_no_value_on_the_host():
    operators = []

    class OperatorLog(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            operators.append(operator.__name__)
            return operator(*args, **kwargs or {})

    # A meta tensor has no values, so any host read raises.
    padded = {name: tensor.to("meta") for name, tensor in pad_rows(create_rows([5, 11])).items()}
    statistics = BatchStatistics()
    with OperatorLog():
        statistics.count_tokens(padded)
    assert len(operators) == 2
