"""When `BenchmarkCallback` evaluates, what it measures, and where it writes the results."""

import copy
import csv
import pickle

import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner

from evalcallbacks import BenchmarkCallback, BestCheckpoint, PlateauStopping, evaluate
from evalcallbacks.reports.store import find_runs
from evalcallbacks.store.run_store import RunStore
from evalcallbacks.utils import console
from tests.integrations.lightning.test_state_preservation import TwoOptimizerModule, request_stop
from tests.support.lightning_runs import (
    SEQUENCE_LENGTH,
    Module,
    ScriptedTask,
    StepActionCallback,
    ValidatedModule,
    build_callback,
    build_gpt,
    build_real_tasks,
    build_trainer,
    fit,
    get_curve_values,
    read_stored_curve,
    rise_linearly,
)
from tests.support.tiny_models import build_tiny_tokenizer

LOSS_TAG = "quiz/bits_per_byte"


def compute_loss(model):
    return evaluate(model, build_tiny_tokenizer(), build_real_tasks()[:1])["quiz"].metrics["bits_per_byte"].value


@pytest.mark.parametrize(
    ("schedule", "options", "expected"),
    [
        ({"steps": [4, 2]}, {}, [0, 2, 4, 6]),
        ({"every_n_steps": 4}, {}, [0, 4, 6]),
        ({}, {"max_steps": 48}, list(range(0, 49, 2))),
        ({}, {"max_epochs": 1}, [0, 1, 2, 3, 4]),
    ],
)
def test_evaluation_runs_before_the_first_step_on_schedule_and_after_the_last(tmp_path, schedule, options, expected):
    fit(tmp_path, callback := build_callback(**schedule), **options)
    assert list(get_curve_values(callback)) == list(read_stored_curve(callback.folder)) == expected


def test_a_scheduled_step_skipped_by_two_optimizers_is_evaluated_at_the_next_step(tmp_path):
    fit(tmp_path, callback := build_callback(steps=[3]), module=TwoOptimizerModule(), max_epochs=1)
    assert list(get_curve_values(callback)) == [0, 4, 8]


@pytest.mark.filterwarnings("error:steps=.* are after")
def test_last_step_counts_the_steps_of_both_optimizers(tmp_path):
    fit(tmp_path, callback := build_callback(steps=[6]), module=TwoOptimizerModule(), max_epochs=1)
    assert RunStore(callback.folder).read_run_metadata()["last_step"] == 8


def test_a_step_is_evaluated_once_while_gradients_accumulate(tmp_path):
    steps = []
    callback = build_callback(every_n_steps=1, on_result=lambda step, results: steps.append(step))
    fit(tmp_path, callback, accumulate_grad_batches=4, max_steps=3)
    assert steps == [0, 1, 2, 3]


def test_a_run_stopped_by_another_callback_is_evaluated_at_its_final_step(tmp_path):
    fit(tmp_path, callback := build_callback(), StepActionCallback(2, request_stop), max_epochs=-1)
    assert list(get_curve_values(callback)) == [0, 3]


def test_steps_beyond_max_steps_cause_a_warning(tmp_path):
    with pytest.warns(UserWarning, match=r"steps=\[7\] are after the run's last step, 6"):
        fit(tmp_path, build_callback(steps=[6, 7]))


def test_each_point_is_the_score_of_the_weights_at_that_step(tmp_path):
    models = {0: build_gpt()}
    snapshot_callback = LambdaCallback(
        on_train_batch_end=lambda trainer, module, *_: models.update({trainer.global_step: copy.deepcopy(module.gpt)})
    )
    trainer = fit(tmp_path, callback := build_callback(build_real_tasks()[:1], steps=[3]), snapshot_callback)
    assert get_curve_values(callback, LOSS_TAG) == pytest.approx(
        {step: compute_loss(models[step]) for step in (0, 3, 6)}, rel=1e-5
    )
    assert (
        trainer.callback_metrics[LOSS_TAG]
        == get_curve_values(callback, LOSS_TAG)[6]
        < get_curve_values(callback, LOSS_TAG)[0]
    )


@pytest.mark.parametrize("averaged", [False, True])
def test_the_evaluated_weights_are_reported_under_weight_averaging(tmp_path, capsys, averaged):
    raw_model = fit(tmp_path).lightning_module.gpt
    callback = build_callback(build_real_tasks()[:1], steps=[], averaged=averaged)
    callbacks = [callback, EMAWeightAveraging(decay=0.9)]
    averaged_model = fit(tmp_path, *(callbacks if averaged else reversed(callbacks))).lightning_module.gpt
    assert compute_loss(raw_model) != pytest.approx(compute_loss(averaged_model), rel=1e-3)
    assert get_curve_values(callback, LOSS_TAG)[6] == pytest.approx(
        compute_loss(averaged_model if averaged else raw_model), rel=1e-5
    )
    assert f"measure the {'averaged' if averaged else 'raw'} weights" in capsys.readouterr().out


def test_the_raw_weights_are_measured_before_averaging_overwrites_them_at_a_late_stop(tmp_path):
    raw_model = fit(tmp_path, max_steps=4).lightning_module.gpt
    callback = build_callback(build_real_tasks()[:1], steps=[])
    late_stop = LambdaCallback(on_train_epoch_end=lambda trainer, _: request_stop(trainer))
    fit(tmp_path, EMAWeightAveraging(decay=0.9), callback, late_stop)
    assert get_curve_values(callback, LOSS_TAG)[4] == pytest.approx(compute_loss(raw_model), rel=1e-5)


def test_only_the_forward_pass_runs_under_autocast(tmp_path):
    modes_and_dtypes = set()
    module = Module()
    task = build_real_tasks()[0]
    module.gpt.blocks[0].mlp[0].register_forward_hook(
        lambda layer, _, output: modes_and_dtypes.add((layer.training, output.dtype))
    )
    fit(tmp_path, callback := build_callback([task], steps=[]), module=module, precision="bf16-mixed", max_steps=1)
    assert modes_and_dtypes == {(True, torch.bfloat16), (False, torch.bfloat16)}
    logprobs = torch.tensor([row["logprobs"] for row in RunStore(callback.folder).records()[0].result.items])
    assert (logprobs != logprobs.bfloat16()).float().mean() > 0.9


def test_loggers_receive_the_optimizer_step_regardless_of_log_every_n_steps(tmp_path):
    logger = CSVLogger(tmp_path)
    callback = build_callback([ScriptedTask(level=lambda step: step / 10)], steps=[3])
    fit(tmp_path, callback, module=TwoOptimizerModule(), logger=logger, log_every_n_steps=1_000, max_steps=8)
    with (tmp_path / "lightning_logs/version_0/metrics.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["skill/accuracy"]]
    assert [(int(row["step"]), float(row["skill/accuracy"])) for row in rows] == [(0, 0), (4, 0.4), (8, 0.8)]
    assert all(0 < float(row["evaluation/share_of_run"]) <= 1 and float(row["work/skill/seconds"]) > 0 for row in rows)
    assert callback.folder.parent == tmp_path / "lightning_logs/version_0/evaluations"


def test_the_store_has_the_tokens_seen_and_the_learning_rate(tmp_path):
    fit(tmp_path, callback := build_callback(steps=[1]), accumulate_grad_batches=2, max_steps=2)
    actual = [(record.tokens, record.learning_rate) for record in RunStore(callback.folder).records()]
    assert actual == [(step * 2 * 4 * SEQUENCE_LENGTH, 1e-2) for step in (0, 1, 2)]


def test_two_runs_with_one_seed_and_no_logger_are_stored_separately(tmp_path):
    callback = build_callback(steps=[])
    for last_step in (2, 3):
        fit(tmp_path, callback, max_steps=last_step)
    assert sorted(list(read_stored_curve(run.folder)) for run in find_runs(tmp_path)) == [[0, 2], [0, 3]]
    assert list(get_curve_values(callback)) == [0, 3]


def test_two_callbacks_keep_their_own_schedules_in_one_run(tmp_path):
    dense = build_callback(every_n_steps=2)
    sparse = build_callback([ScriptedTask("other")], steps=[3])
    fit(tmp_path, dense, sparse)
    (run,) = find_runs(tmp_path)
    assert (list(read_stored_curve(run.folder)), list(read_stored_curve(run.folder, "other"))) == (
        [0, 2, 4, 6],
        [0, 3, 6],
    )


def test_the_final_summary_has_one_line_per_task(tmp_path, capsys):
    fit(
        tmp_path,
        callback := build_callback([ScriptedTask(), ScriptedTask("late", rise_linearly)], every_n_steps=4),
        max_steps=64,
    )
    output = capsys.readouterr().out
    assert output.count("Step ") == 17
    assert [line.split()[0] for line in output.splitlines()[-2:]] == ["skill/accuracy", "late/accuracy"]
    assert "saturated since step" in output.splitlines()[-2]
    assert "still rising" in output.splitlines()[-1]
    assert [verdict.state for verdict in callback.verdicts.values()] == ["saturated", "rising"]


def test_a_long_evaluation_shows_progress(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(console, "SECONDS_BETWEEN_PROGRESS_LINES", 0)
    fit(tmp_path, build_callback(build_real_tasks()[:1]), max_steps=1)
    assert "Step 1: evaluating quiz" in capsys.readouterr().out


def test_an_exception_from_on_result_ends_the_run(tmp_path):
    def prune(step, results):
        if results["skill"].metrics["accuracy"].value > 0.5:
            raise LookupError(step)

    with pytest.raises(LookupError, match="3"):
        fit(tmp_path, callback := build_callback(on_result=prune))
    assert list(read_stored_curve(callback.folder)) == [0, 1, 2, 3]


@pytest.mark.parametrize("model", ["gpt", lambda module: module.gpt])
def test_the_model_and_tokenizer_can_be_named(tmp_path, model):
    module = Module()
    module.teacher = build_gpt(seed=1).requires_grad_(False)
    module.text = build_tiny_tokenizer()
    fit(
        tmp_path, callback := BenchmarkCallback("text", build_real_tasks()[:1], model=model), module=module, max_steps=1
    )
    assert get_curve_values(callback, LOSS_TAG)[1] == pytest.approx(compute_loss(module.gpt), rel=1e-5)


def test_a_model_without_a_configured_length_is_limited_to_the_training_length(tmp_path):
    module = Module(build_gpt(block_size=SEQUENCE_LENGTH))
    lengths = []
    del module.gpt.block_size
    module.gpt.positions = torch.nn.Sequential(module.gpt.positions)
    module.gpt.register_forward_pre_hook(lambda model, inputs: lengths.append(inputs[0].shape[1]))

    class LongInputTask(ScriptedTask):
        def run(self, lm):
            return lm.score([("the cat " * 50, "was")])[0]

    fit(tmp_path, build_callback([LongInputTask()]), module=module, max_steps=1)
    assert max(lengths) == SEQUENCE_LENGTH


def test_fast_dev_run_evaluates_each_task_once_and_writes_nothing(tmp_path):
    fit(tmp_path, callback := build_callback(), PlateauStopping(), BestCheckpoint(), fast_dev_run=3)
    assert list(get_curve_values(callback)) == [0]
    assert not list(tmp_path.iterdir())


def test_validate_and_test_neither_evaluate_nor_reset_the_history(tmp_path):
    callback = build_callback(steps=[2, 3])
    module = ValidatedModule()
    checkpointer = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
    trainer = build_trainer(tmp_path, callback, checkpointer, PlateauStopping("val_loss"), max_steps=4)
    trainer.validate(module, verbose=False)
    assert callback.history == {}
    trainer.fit(module)
    trainer.test(module, ckpt_path=tmp_path / "step=2.ckpt", verbose=False)
    trainer.fit_loop.epoch_loop.max_steps = 6
    trainer.fit(module)
    assert list(get_curve_values(callback)) == list(read_stored_curve(callback.folder)) == [0, 2, 3, 4, 6]


@pytest.mark.slow
def test_the_tuner_adds_no_points(tmp_path):
    module = Module()
    module.batch_size = 2
    trainer = build_trainer(tmp_path, callback := build_callback(steps=[]), PlateauStopping())
    Tuner(trainer).lr_find(module, num_training=5, attr_name="rate", update_attr=False)
    Tuner(trainer).scale_batch_size(module, max_trials=2)
    assert not find_runs(tmp_path)
    trainer.fit(module)
    assert list(get_curve_values(callback)) == [0, 6]


def test_every_hook_that_a_subclass_overrides_is_called(tmp_path):
    calls = []

    class RecordingCallback(BenchmarkCallback):
        def on_train_batch_start(self, *arguments):
            calls.append("start")
            super().on_train_batch_start(*arguments)

        def on_after_backward(self, *arguments):
            calls.append("backward")
            super().on_after_backward(*arguments)

    fit(tmp_path, RecordingCallback(build_tiny_tokenizer(), [ScriptedTask()]), max_steps=3)
    assert calls == ["start", "backward"] * 3


def test_the_callbacks_can_be_pickled_before_and_after_a_run(tmp_path):
    callbacks = pickle.loads(pickle.dumps([build_callback(build_real_tasks()), PlateauStopping()]))
    fit(tmp_path, *callbacks, max_steps=1)
    assert get_curve_values(pickle.loads(pickle.dumps(callbacks))[0], LOSS_TAG) == get_curve_values(
        callbacks[0], LOSS_TAG
    )
