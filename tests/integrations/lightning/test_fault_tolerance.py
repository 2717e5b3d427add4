"""A failure during training loses only the affected result and is reported. A signal still ends the run."""

import errno
import math
import resource
import signal

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.utilities.exceptions import SIGTERMException

from evalcallbacks import Probes
from evalcallbacks.store import run_store as store
from tests.support.lightning_runs import (
    Module,
    ScriptedTask,
    StepActionCallback,
    build_callback,
    build_real_tasks,
    fit,
    get_curve_values,
    have_equal_weights,
    read_stored_curve,
)

STEPS = [0, 2, 4, 6]


def get_nan_steps(curve):
    assert list(curve) == STEPS
    return [step for step, value in curve.items() if math.isnan(value)]


def build_module_with_evaluation_hook(step, action):
    """Return a module that calls `action` on its first block's output during the evaluation of `step`."""
    module = Module()
    module.gpt.blocks[0].register_forward_hook(
        lambda block, _, output: action(output) if module.global_step == step and not block.training else None
    )
    return module


def build_failing_action(error):
    def action(*_, **__):
        raise error

    return action


@pytest.fixture(scope="module")
def baseline_weights(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("plain")).model.state_dict()


@pytest.mark.parametrize(
    "failure",
    [
        build_failing_action(RuntimeError("broken")),
        build_failing_action(torch.OutOfMemoryError()),
        build_failing_action(MemoryError()),
        lambda x: x * math.nan,
    ],
    ids=["exception", "device memory", "host memory", "NaN logits"],
)
def test_a_model_failure_loses_only_the_results_of_that_step(tmp_path, capsys, baseline_weights, failure):
    callback = build_callback([*build_real_tasks(), ScriptedTask()], every_n_steps=2)
    trainer = fit(tmp_path, callback, module=build_module_with_evaluation_hook(2, failure))
    assert have_equal_weights(trainer.model.state_dict(), baseline_weights)
    assert (
        get_nan_steps(get_curve_values(callback, "quiz/accuracy"))
        == get_nan_steps(read_stored_curve(callback.folder, "tries"))
        == [2]
    )
    assert get_nan_steps(get_curve_values(callback)) == []
    assert "not measured" in capsys.readouterr().out


def test_a_repeatedly_failing_check_is_named_in_the_final_summary(tmp_path, capsys):
    def check(item, completion):
        return 1 / (module.global_step < 4) > 0

    module = Module()
    probes = Probes([{"prompt": "The cat"}], check=check, max_new_tokens=2)
    trainer = fit(tmp_path, callback := build_callback([probes, ScriptedTask()], every_n_steps=2), module=module)
    assert (
        get_nan_steps(get_curve_values(callback, "probes/pass_rate")),
        get_nan_steps(get_curve_values(callback)),
    ) == (
        [4, 6],
        [],
    )
    assert trainer.callback_metrics["probes/pass_rate"].isnan()
    summary_line = capsys.readouterr().out.splitlines()[-1]
    assert summary_line.startswith("probes failed in 2 of 4 evaluations")
    assert "division by zero" in summary_line


def test_a_full_disk_loses_only_the_stored_results(tmp_path, caplog, monkeypatch):
    raise_disk_full = build_failing_action(OSError(errno.ENOSPC, "No space left on device"))
    fill_disk = StepActionCallback(1, lambda _: monkeypatch.setattr(store, "write_document", raise_disk_full))
    free_disk = StepActionCallback(3, lambda _: monkeypatch.undo())
    fit(tmp_path, callback := build_callback(every_n_steps=2), fill_disk, free_disk)
    assert (get_nan_steps(get_curve_values(callback)), list(read_stored_curve(callback.folder))) == ([], [0, 4, 6])
    assert "skill at step 2 could not be stored" in caplog.text


def test_a_failing_logger_does_not_affect_the_other_loggers(tmp_path, caplog):
    failing_logger = CSVLogger(tmp_path, "failing")
    working_logger = CSVLogger(tmp_path, "working")
    failing_logger.log_metrics = build_failing_action(ConnectionError("offline"))
    fit(tmp_path, callback := build_callback(every_n_steps=2), logger=[failing_logger, working_logger])
    assert list(read_stored_curve(callback.folder)) == STEPS
    assert len((tmp_path / "working/version_0/metrics.csv").read_text().splitlines()) == 1 + len(STEPS)
    assert "offline" in caplog.text


def test_a_closed_terminal_does_not_end_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr("rich.console.Console.print", build_failing_action(OSError(errno.EIO, "Input/output error")))
    assert fit(tmp_path, build_callback()).global_step == 6


@pytest.fixture
def _restore_signal_handlers():
    """After either signal, Lightning leaves SIGINT ignored and its own SIGTERM handler installed."""
    original_handlers = {
        signal_number: signal.getsignal(signal_number) for signal_number in (signal.SIGINT, signal.SIGTERM)
    }
    signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    for signal_number, handler in original_handlers.items():
        signal.signal(signal_number, handler)


@pytest.mark.usefixtures("_restore_signal_handlers")
@pytest.mark.parametrize(
    ("signal_number", "exception_type"), [(signal.SIGINT, SystemExit), (signal.SIGTERM, SIGTERMException)]
)
def test_a_signal_aborts_the_evaluation_and_a_resume_repeats_it(tmp_path, signal_number, exception_type):
    evaluated_steps = []

    def build_callbacks():
        tasks = [*build_real_tasks(), ScriptedTask(level=lambda step: evaluated_steps.append(step) or 0.5)]
        return build_callback(tasks, every_n_steps=2), ModelCheckpoint(tmp_path, "interrupted", save_on_exception=True)

    module = build_module_with_evaluation_hook(2, lambda _: signal.raise_signal(signal_number))
    callback, checkpointer = build_callbacks()
    with pytest.raises(exception_type):
        fit(tmp_path, callback, checkpointer, module=module)
    assert (module.global_step, evaluated_steps, list(read_stored_curve(callback.folder, "quiz"))) == (2, [0], [0])
    assert all(submodule.training for submodule in module.modules())
    fit(tmp_path, *build_callbacks(), ckpt_path=tmp_path / "interrupted.ckpt")
    assert get_nan_steps(read_stored_curve(callback.folder, "quiz")) == []


@pytest.mark.parametrize("logger", [TensorBoardLogger, CSVLogger])
@pytest.mark.parametrize("recovery_step", [3, None])
def test_a_disk_that_rejects_every_write_does_not_end_the_run(tmp_path, logger, recovery_step):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    fill_disk = StepActionCallback(1, lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1])))
    free_disk = StepActionCallback(recovery_step, lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, limits))
    try:
        trainer = fit(
            tmp_path, callback := build_callback(every_n_steps=2), fill_disk, free_disk, logger=logger(tmp_path)
        )
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (trainer.global_step, list(read_stored_curve(callback.folder))) == (6, [0, 4, 6] if recovery_step else [0])


def test_nan_scores_without_an_exception_are_reported_and_counted_as_failures(tmp_path, capsys):
    def diverge(trainer):
        trainer.model.gpt.head.weight.data.fill_(math.nan)

    fit(tmp_path, build_callback(build_real_tasks()[:1], every_n_steps=2), StepActionCallback(3, diverge))
    output = capsys.readouterr().out
    assert output.count("    5 of 5 items scored NaN") == 2
    assert output.splitlines()[-1].startswith("quiz failed in 2 of 4 evaluations, last with: 5 of 5 items scored NaN")
