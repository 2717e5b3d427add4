"""The length limit, the token count, schedule-free weights and the requeue signal on two processes."""

import signal

import pytest
import torch
from torch import distributed
from torch.utils.data import DataLoader

from evalcallbacks.reports.store import open_run
from tests.integrations.lightning.test_batches import CAPACITY, AnyBatchModule, create_rows, pad_rows
from tests.integrations.lightning.test_distributed import get_local_weights
from tests.support.lightning_runs import (
    DeterministicModule,
    ScriptedTask,
    StepActionCallback,
    build_callback,
    build_real_tasks,
    fit,
    read_stored_curve,
)
from tests.support.ranks import get_strategy_options, run_on_ranks

pytestmark = pytest.mark.slow


def train_on_unequal_batches(directory):
    batch = pad_rows(create_rows([[5, 5], [20, 20]][distributed.get_rank()]), width=32)
    options = get_strategy_options("ddp") | {"module": AnyBatchModule(DataLoader([batch] * 4, batch_size=None))}
    fit(directory, build_callback(every_n_steps=2), max_steps=4, use_distributed_sampler=False, **options)


def test_all_ranks_determine_the_limit_and_the_token_count(tmp_path):
    run_on_ranks(2, train_on_unequal_batches, tmp_path)
    run = open_run(tmp_path)
    assert run.read_run_metadata()["max_length"] == CAPACITY
    assert [record.tokens for record in run.records()] == [0, 100, 200]


def train_schedule_free(directory, options, *callbacks):
    import schedulefree

    module = options["module"]
    module.configure_optimizers = lambda: schedulefree.AdamWScheduleFree(module.parameters(), lr=0.05, foreach=False)
    module.on_train_start = lambda: module.trainer.optimizers[0].train()
    return get_local_weights(fit(directory, *callbacks, max_steps=4, **options))


def compare_schedule_free_runs(directory, strategy_name):
    expected = train_schedule_free(directory, get_strategy_options(strategy_name))
    return (
        train_schedule_free(
            directory, get_strategy_options(strategy_name), build_callback(build_real_tasks()[:1], every_n_steps=2)
        )
        == expected
    )


@pytest.mark.parametrize("strategy_name", ["ddp", "fsdp", "fsdp2"])
def test_schedule_free_weights_are_scored_and_restored_on_every_rank(tmp_path, strategy_name):
    pytest.importorskip("schedulefree")
    assert run_on_ranks(2, compare_schedule_free_runs, tmp_path / "ranks", strategy_name) == [True, True]
    callback = build_callback(build_real_tasks()[:1], every_n_steps=2)
    train_schedule_free(tmp_path / "single", {"module": DeterministicModule()}, callback)
    actual = open_run(tmp_path / "ranks").records()[-1].result.metrics["bits_per_byte"].value
    assert actual == pytest.approx(callback.history["quiz/bits_per_byte"][4].value, rel=1e-3)


def receive_requeue_signal(directory):
    """Rank 1 receives the signal during the evaluation of step 2, and rank 0 only at step 3."""
    options = get_strategy_options("ddp")
    handled_steps = []
    pending_signals = [signal.SIGUSR1] * distributed.get_rank()

    def save_checkpoint(*_):
        distributed.all_reduce(torch.zeros(1))
        handled_steps.append(options["module"].global_step)

    def get_score(step):
        if step == 2 and pending_signals:
            signal.raise_signal(pending_signals.pop())
        return 0.5

    signal.signal(signal.SIGUSR1, save_checkpoint)
    late_signal = StepActionCallback(3, lambda trainer: trainer.is_global_zero and signal.raise_signal(signal.SIGUSR1))
    fit(
        directory, build_callback([ScriptedTask(level=get_score)], every_n_steps=2), late_signal, max_steps=4, **options
    )
    return handled_steps


def test_every_rank_handles_the_requeue_signal_once_after_the_evaluation(tmp_path):
    assert run_on_ranks(2, receive_requeue_signal, tmp_path) == [[2], [2]]
    assert read_stored_curve(open_run(tmp_path).folder) == {0: 0.5, 2: 0.5, 4: 0.5}
