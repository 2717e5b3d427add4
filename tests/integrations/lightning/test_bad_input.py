"""Each configuration error is raised before the first step, with a message that names the cause."""

from datetime import timedelta

import pytest
from lightning.pytorch.callbacks import EarlyStopping, EMAWeightAveraging, ModelCheckpoint
from lightning.pytorch.strategies import SingleDeviceStrategy

from evalcallbacks import BenchmarkCallback, BestCheckpoint, ForgettingStopping, PlateauStopping, SetupError
from tests.support.lightning_runs import (
    Module,
    ScriptedTask,
    ValidatedModule,
    build_callback,
    build_gpt,
    build_real_tasks,
    fit,
)

TAG = "skill/accuracy"

INVALID_CONFIGURATIONS = {
    "steps and every_n_steps are mutually exclusive": lambda: [build_callback(steps=[1], every_n_steps=1)],
    "steps must be a list, got 500": lambda: [build_callback(steps=500)],
    "Each of steps .*-1": lambda: [build_callback(steps=[-1])],
    "Each of steps .*0.5": lambda: [build_callback(steps=[0.5])],
    "every_n_steps .*0": lambda: [build_callback(every_n_steps=0)],
    "max_overhead .*got 2": lambda: [build_callback(max_overhead=2)],
    "dirpath must be a local directory": lambda: [build_callback(dirpath="memory://runs")],
    "results cannot be stored here": lambda: [build_callback(dirpath=__file__)],
    "skill": lambda: [build_callback([ScriptedTask(), ScriptedTask()])],
    ".*skill": lambda: [build_callback(), build_callback(steps=[1])],
    "neither a file nor an attribute": lambda: [BenchmarkCallback("tokenizer", [ScriptedTask()])],
    "children are: gpt": lambda: [build_callback(model="net")],
    "torch.nn.Module, got float": lambda: [build_callback(model="rate")],
    "no WeightAveraging callback": lambda: [build_callback(averaged=True)],
    "no task produces 'skill/acc'. The tags are skill/accuracy": lambda: [
        build_callback(),
        PlateauStopping("skill/acc"),
    ],
    "no task produces 'skil/accuracy'": lambda: [build_callback(), PlateauStopping("skil/accuracy")],
    "no task produces 'skil/loss'": lambda: [build_callback(), ForgettingStopping("skil/loss")],
    "no task produces 'val_loss'": lambda: [build_callback(), BestCheckpoint("val_loss")],
    "'val_loss' is not logged": lambda: [PlateauStopping("val_loss")],
    "PlateauStopping has no metric to monitor": lambda: [PlateauStopping()],
    "BestCheckpoint has no metric to monitor": lambda: [BestCheckpoint()],
    "monitor is empty": lambda: [PlateauStopping([])],
    "min_gain is 2": lambda: [PlateauStopping(min_gain=2)],
    "cooldown .*got 100": lambda: [PlateauStopping(cooldown=100)],
    "mode .*got 'up'": lambda: [PlateauStopping(mode="up")],
    "tolerance .*got -1": lambda: [ForgettingStopping(tolerance=-1)],
    "direction of skill/accuracy. Set mode='max'": lambda: [build_callback(), EarlyStopping(TAG)],
    "train_time_interval": lambda: [
        build_callback(),
        ModelCheckpoint(monitor=TAG, mode="max", train_time_interval=timedelta(1)),
    ],
    "holds the averaged weights": lambda: [build_callback(), BestCheckpoint(), EMAWeightAveraging()],
}


def assert_rejected(directory, message_pattern, build_callbacks, module=None, error=SetupError, **options):
    module = module or Module()
    with pytest.raises(error, match=message_pattern):
        fit(directory, *build_callbacks(), module=module, **options)
    assert module.seen == []


@pytest.mark.parametrize("message_pattern", INVALID_CONFIGURATIONS)
def test_an_invalid_configuration_is_rejected_before_the_first_step(tmp_path, message_pattern):
    assert_rejected(tmp_path, message_pattern, INVALID_CONFIGURATIONS[message_pattern])


def test_a_tokenizer_larger_than_the_vocabulary_is_rejected(tmp_path):
    assert_rejected(tmp_path, "352", lambda: [build_callback(build_real_tasks())], Module(build_gpt(vocab=300)))


def test_a_task_that_cannot_run_raises_its_own_error(tmp_path):
    assert_rejected(
        tmp_path, "zero", lambda: [build_callback([ScriptedTask(level=lambda step: 1 / 0)])], error=Exception
    )


def test_the_error_for_an_unknown_validation_metric_lists_the_logged_metrics(tmp_path):
    assert_rejected(tmp_path, "Validation logs val_loss", lambda: [PlateauStopping("val/loss")], ValidatedModule())


def test_an_unsupported_strategy_is_rejected(tmp_path):
    strategy = type("SingleDeviceXLAStrategy", (SingleDeviceStrategy,), {})()
    assert_rejected(
        tmp_path, "cannot evaluate under SingleDeviceXLAStrategy", lambda: [build_callback()], strategy=strategy
    )
