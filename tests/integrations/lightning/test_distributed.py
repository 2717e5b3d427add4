"""Lightning's distributed strategies on two and three processes."""

import os
import signal

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import distributed
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from evalcallbacks import BestCheckpoint, MultipleChoice, PlateauStopping, Tracker
from evalcallbacks.reports.store import find_runs, open_run
from tests.integrations.lightning.test_fault_tolerance import get_nan_steps
from tests.support.lightning_runs import (
    DeterministicModule,
    Module,
    ScriptedTask,
    StepActionCallback,
    build_callback,
    build_gpt,
    build_real_tasks,
    compute_saturating_score,
    fit,
    get_curve_values,
    read_stored_curve,
)
from tests.support.ranks import get_strategy_options, run_on_ranks
from tests.support.tiny_models import build_tiny_tokenizer
from tests.training.test_tracker import run_training_steps

pytestmark = pytest.mark.slow

STRATEGY_NAMES = ["ddp", "fsdp", "fsdp2"]


def build_tasks():
    single_item_task = MultipleChoice(
        [{"context": "The cat", "choices": ["was", "went"], "answer": 0}], name="fewer_than_ranks"
    )
    return [*build_real_tasks(), single_item_task]


def assert_same_results(directory, expected_directory):
    actual = open_run(directory).records()
    expected = open_run(expected_directory).records()
    assert [(record.step, record.result.task, record.result.error) for record in actual] == [
        (record.step, record.result.task, None) for record in expected
    ]
    for record, expected_record in zip(actual, expected, strict=True):
        for row, expected_row in zip(record.result.items, expected_record.result.items, strict=True):
            assert row.get("completions") == expected_row.get("completions")
            assert row.get("logprobs", []) == pytest.approx(expected_row.get("logprobs", []), abs=2e-3)


@pytest.fixture(scope="module")
def single_process_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("single_process")
    fit(directory, build_callback(build_tasks(), every_n_steps=2), module=DeterministicModule(), max_steps=4)
    return directory


def get_local_weights(trainer):
    shards = [weight.to_local() if hasattr(weight, "to_local") else weight for weight in trainer.model.parameters()]
    return torch.cat([shard.detach().flatten() for shard in shards]).tolist()


def train_with_and_without_callback(directory, strategy_name):
    baseline = fit(directory, max_steps=4, **get_strategy_options(strategy_name))
    callback = build_callback(build_tasks(), every_n_steps=2)
    trainer = fit(
        directory,
        callback,
        BestCheckpoint(),
        max_steps=4,
        logger=CSVLogger(directory, version=0),
        **get_strategy_options(strategy_name),
    )
    weights_are_equal = get_local_weights(trainer) == get_local_weights(baseline)
    return weights_are_equal, trainer.callback_metrics["quiz/bits_per_byte"].item(), callback.folder is not None


@pytest.mark.parametrize(
    ("strategy_name", "world_size"),
    [*((name, world_size) for name in STRATEGY_NAMES for world_size in (2, 3)), ("tensor parallel", 2)],
)
def test_results_equal_a_single_process_run_and_the_weights_are_unchanged(
    tmp_path, single_process_directory, strategy_name, world_size
):
    weights_are_equal, losses, has_output_directory = zip(
        *run_on_ranks(world_size, train_with_and_without_callback, tmp_path, strategy_name), strict=True
    )
    assert all(weights_are_equal)
    assert len(set(losses)) == 1
    assert has_output_directory == (True, *[False] * (world_size - 1))
    assert_same_results(tmp_path, single_process_directory)


def count_evaluated_tokens(directory):
    options = get_strategy_options("ddp") if distributed.is_initialized() else {"module": DeterministicModule()}
    counts = []
    counted_step = 2  # Earlier evaluations run the full parity check, which every rank repeats.
    options["module"].gpt.register_forward_pre_hook(
        lambda model, inputs: (
            None if model.training or options["module"].global_step < counted_step else counts.append(inputs[0].numel())
        )
    )
    items = [
        {"context": f"{index} " + "the cat " * (1 + 19 * (index < 20)), "choices": ["a", "b"], "answer": 0}
        for index in range(80)
    ]
    callback = build_callback([MultipleChoice(items)], way="plain", max_length=64, every_n_steps=1)
    fit(directory, callback, max_steps=counted_step, **options)
    return sum(counts)


def test_items_are_split_by_cost(tmp_path):
    total_count = count_evaluated_tokens(tmp_path)
    assert [
        rank_count / total_count for rank_count in run_on_ranks(2, count_evaluated_tokens, tmp_path)
    ] == pytest.approx([0.5, 0.5], abs=0.08)


def train_until_plateau(directory, strategy_name):
    stopper = PlateauStopping()
    best = BestCheckpoint()
    trainer = fit(
        directory, build_callback(every_n_steps=3), stopper, best, max_steps=72, **get_strategy_options(strategy_name)
    )
    resumed = fit(
        directory,
        callback := build_callback(every_n_steps=3),
        PlateauStopping(),
        ckpt_path=stopper.resume_path,
        max_steps=trainer.global_step + 1,
        **get_strategy_options(strategy_name),
    )
    return (
        trainer.global_step,
        best.best_step,
        resumed.global_step,
        callback.history and list(get_curve_values(callback)),
    )


@pytest.mark.parametrize("strategy_name", STRATEGY_NAMES)
def test_all_ranks_stop_at_the_same_step_and_can_resume(tmp_path, strategy_name):
    stop_step = fit(
        tmp_path / "single_process", build_callback(every_n_steps=3), PlateauStopping(), max_steps=72
    ).global_step
    first, second = run_on_ranks(2, train_until_plateau, tmp_path / "ranks", strategy_name)
    assert first[:3] == second[:3]
    assert (first[0], first[2], first[3]) == (stop_step, stop_step + 1, [*range(0, stop_step + 1, 3), stop_step + 1])
    assert stop_step < 72


class RankZeroLoggingModule(DeterministicModule):
    def training_step(self, batch, batch_idx):
        if self.global_rank == 0:
            self.log(
                "loss",
                2 - compute_saturating_score(self.global_step) + 1e-5 * (self.global_step % 7),
                rank_zero_only=True,
            )
        return super().training_step(batch, batch_idx)


def train_until_logged_plateau(directory):
    return fit(
        directory,
        PlateauStopping("loss"),
        max_steps=72,
        **get_strategy_options("ddp") | {"module": RankZeroLoggingModule()},
    ).global_step


def test_a_metric_that_one_rank_logs_stops_all_ranks(tmp_path):
    first, second = run_on_ranks(2, train_until_logged_plateau, tmp_path)
    assert first == second < 72


def train_two_steps(directory):
    checkpointer = ModelCheckpoint(directory, "saved", every_n_train_steps=2)
    fit(
        directory,
        build_callback(build_tasks(), every_n_steps=2),
        checkpointer,
        max_steps=2,
        **get_strategy_options("ddp"),
    )


def test_a_resume_may_use_another_number_of_devices(tmp_path, single_process_directory):
    run_on_ranks(3, train_two_steps, tmp_path)
    callback = build_callback(build_tasks(), every_n_steps=2)
    fit(tmp_path, callback, module=DeterministicModule(), ckpt_path=tmp_path / "saved.ckpt", max_steps=4)
    assert_same_results(tmp_path, single_process_directory)


class SingleRankFailureTask(ScriptedTask):
    def __init__(self, name, rank, call_index):
        super().__init__(name)
        self.rank = rank
        self.call_index = call_index

    def run(self, lm):
        for call_index in range(3):
            if (lm.step, distributed.get_rank(), call_index) == (2, self.rank, self.call_index):
                raise RuntimeError(f"rank {self.rank} failed")
            if call_index < 2:
                lm.score([("The cat", " was"), ("Tom", " went")])
        return 0.5


def train_with_failing_tasks(directory, strategy_name):
    failing_tasks = [
        SingleRankFailureTask(f"fault_{rank}_{call_index}", rank, call_index)
        for rank in (0, 1)
        for call_index in range(3)
    ]
    return fit(
        directory,
        build_callback([*failing_tasks, *build_real_tasks()], every_n_steps=2),
        **get_strategy_options(strategy_name),
    ).global_step


@pytest.mark.parametrize("strategy_name", STRATEGY_NAMES)
def test_all_ranks_skip_a_task_that_fails_on_one(tmp_path, strategy_name):
    assert run_on_ranks(2, train_with_failing_tasks, tmp_path, strategy_name) == [6, 6]
    run = open_run(tmp_path)
    for task in run.series():
        assert get_nan_steps(read_stored_curve(run.folder, task)) == ([2] if "fault" in task else [])
    assert "rank 1 failed" in run.records("fault_1_1")[1].result.error


def train_with_forward_hook(directory, strategy_name, rank, action):
    options = get_strategy_options(strategy_name)
    module = options["module"]

    def run_action(block, inputs, output):
        if (module.global_step, module.global_rank, block.training) == (2, rank, False):
            action()

    module.gpt.blocks[0].mlp.register_forward_hook(run_action)
    try:
        fit(directory, build_callback(build_real_tasks(), every_n_steps=2), **options)
    except (Exception, SIGTERMException) as error:
        return module.global_step, f"{type(error).__name__}: {error}"
    return module.global_step, None


def raise_kernel_error():
    raise RuntimeError("the kernel failed")


def test_a_forward_error_on_one_rank_loses_only_the_results_of_that_step(tmp_path):
    assert run_on_ranks(2, train_with_forward_hook, tmp_path, "ddp", 1, raise_kernel_error) == [(6, None)] * 2
    assert get_nan_steps(read_stored_curve(open_run(tmp_path).folder, "quiz")) == [2]


@pytest.mark.parametrize("strategy_name", ["fsdp", "fsdp2"])
def test_an_error_inside_a_sharded_forward_pass_ends_all_ranks(tmp_path, strategy_name):
    (first_step, first_error), (second_step, second_error) = run_on_ranks(
        2, train_with_forward_hook, tmp_path, strategy_name, 1, raise_kernel_error
    )
    assert (first_step, second_step) == (2, 2)
    assert first_error is not None
    assert "the kernel failed" in second_error


def send_sigterm():
    os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize(("strategy_name", "rank"), [("ddp", 0), ("ddp", 1), ("fsdp2", 1)])
def test_sigterm_in_an_evaluation_ends_all_ranks_at_that_step(tmp_path, strategy_name, rank):
    assert (
        run_on_ranks(2, train_with_forward_hook, tmp_path, strategy_name, rank, send_sigterm)
        == [(2, "SIGTERMException: ")] * 2
    )
    assert all(record.result.error is None for record in open_run(tmp_path).records())


def get_setup_error(directory):
    try:
        fit(directory, build_callback(dirpath=__file__), StepActionCallback(1), **get_strategy_options("ddp"))
    except Exception as error:
        return str(error)


def test_a_setup_error_on_rank_zero_is_raised_on_all_ranks(tmp_path):
    assert all("results cannot be stored here" in message for message in run_on_ranks(2, get_setup_error, tmp_path))


def train_with_tracker(directory, strategy_name):
    module = Module(DistributedDataParallel(build_gpt()) if strategy_name == "ddp" else fully_shard(build_gpt()))
    with Tracker(module.gpt, build_tiny_tokenizer(), build_tasks(), every_n_steps=2, dirpath=directory) as tracker:
        for step in run_training_steps(module, module.configure_optimizers(), range(1, 5)):
            tracker.update(step)


@pytest.mark.parametrize("strategy_name", ["ddp", "fsdp2"])
def test_a_plain_loop_on_two_ranks_equals_one_process(tmp_path, single_process_directory, strategy_name):
    run_on_ranks(2, train_with_tracker, tmp_path, strategy_name)
    assert len(find_runs(tmp_path)) == 1
    assert_same_results(tmp_path, single_process_directory)
