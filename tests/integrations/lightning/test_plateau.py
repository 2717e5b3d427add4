"""`PlateauStopping`: the stopping criteria, the cooldown, and resuming."""

import itertools
import math
import signal

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.optim import lr_scheduler

from evalcallbacks import PlateauStopping
from evalcallbacks.store.run_store import RunStore
from tests.support.lightning_runs import (
    DeterministicModule,
    Module,
    ScriptedTask,
    SimulatedCrash,
    StepActionCallback,
    ValidatedModule,
    build_callback,
    build_gpt,
    compute_saturating_score,
    fit,
    get_curve_values,
    have_equal_weights,
    read_stored_curve,
    rise_linearly,
)

MAX_STEPS = 72


def run_training(directory, *other_callbacks, tasks=None, stopper=None, module=None, **options):
    callback = build_callback(tasks, every_n_steps=3)
    stopper = stopper or PlateauStopping(cooldown=0.25)
    trainer = fit(
        directory,
        stopper,
        callback,
        *other_callbacks,
        module=module or DeterministicModule(),
        **{"max_steps": MAX_STEPS} | options,
    )
    return trainer, callback, stopper


def get_weights(trainer):
    return trainer.lightning_module.state_dict()


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    return run_training(tmp_path_factory.mktemp("uninterrupted"))


def test_a_plateau_triggers_a_checkpoint_a_cooldown_an_evaluation_and_a_final_checkpoint(tmp_path, capsys):
    trainer, callback, stopper = run_training(tmp_path)
    plateau_step = stopper.plateau_step
    final_step = trainer.global_step
    assert compute_saturating_score(MAX_STEPS) - compute_saturating_score(plateau_step) < 0.02
    assert final_step == stopper.stopped_step == plateau_step + math.ceil(plateau_step / 4) < 0.9 * MAX_STEPS
    assert max(get_curve_values(callback)) == final_step
    cooled_path, plateau_path = sorted((tmp_path / "checkpoints").iterdir())
    assert [torch.load(path, weights_only=True)["global_step"] for path in (plateau_path, cooled_path)] == [
        plateau_step,
        final_step,
    ]
    assert have_equal_weights(torch.load(cooled_path)["state_dict"], get_weights(trainer))
    output = capsys.readouterr().out
    assert f"at step {final_step} of {MAX_STEPS}, saving {MAX_STEPS - final_step} steps" in output
    assert f"To resume training: trainer.fit(module, ckpt_path='{plateau_path}')" in output
    assert RunStore(callback.folder).read_run_metadata()["stop_reason"] == stopper.reason
    assert "skill/accuracy" in stopper.reason


SCHEDULERS = {
    "none": (None, lambda step: 1.0),
    "overwriting": (
        lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
        lambda step: 1 / (1 + step),
    ),
    "compounding": (lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.99), lambda step: 0.99**step),
}


@pytest.mark.parametrize("scheduler_name", SCHEDULERS)
def test_the_applied_learning_rate_decays_linearly_to_zero_under_any_scheduler(tmp_path, scheduler_name):
    scheduler, get_scheduled_rate = SCHEDULERS[scheduler_name]

    class RateRecordingModule(DeterministicModule):
        """Has one parameter with gradient -1, so each update equals the applied learning rate."""

        def __init__(self):
            super().__init__(build_gpt())
            self.distance = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))
            self.distances = []

        def forward(self, ids):
            return self.gpt(ids)

        def training_step(self, batch, batch_idx):
            self.distances.append(self.distance.item())
            return -self.distance

        def configure_optimizers(self):
            optimizer = torch.optim.SGD([self.distance], lr=1.0)
            return [optimizer], [{"scheduler": scheduler(optimizer), "interval": "step"}] if scheduler else []

    trainer, callback, stopper = run_training(tmp_path, module=(module := RateRecordingModule()))
    start_step = stopper.plateau_step
    final_step = trainer.global_step
    expected = [
        get_scheduled_rate(step) * min(1, (final_step - step) / (final_step - start_step)) for step in range(final_step)
    ]
    assert [
        after - before for before, after in itertools.pairwise([*module.distances, module.distance.item()])
    ] == pytest.approx(expected)
    assert RunStore(callback.folder).records()[-1].learning_rate == pytest.approx(expected[-1])
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(get_scheduled_rate(final_step))


def fail_from_step_12(step):
    return compute_saturating_score(step) if step < 12 else 1 / 0


@pytest.mark.parametrize(
    "tasks",
    [
        pytest.param([ScriptedTask(), ScriptedTask("late", rise_linearly)], id="one metric is improving"),
        pytest.param([ScriptedTask(level=lambda step: 0.25)], id="no metric has improved"),
        pytest.param([ScriptedTask(), ScriptedTask("broken", fail_from_step_12)], id="one metric has no result"),
    ],
)
def test_training_continues_when(tmp_path, tasks):
    trainer, _, stopper = run_training(tmp_path, tasks=tasks)
    assert (trainer.global_step, stopper.plateau_step) == (MAX_STEPS, None)


def test_only_the_monitored_tags_determine_the_stop(tmp_path, uninterrupted):
    tasks = [ScriptedTask(), ScriptedTask("late", rise_linearly)]
    stopper = PlateauStopping("skill/accuracy", cooldown=0)
    assert run_training(tmp_path, tasks=tasks, stopper=stopper)[0].global_step == uninterrupted[2].plateau_step


def test_advise_only_does_not_change_training(tmp_path, capsys, uninterrupted):
    trainer, *_ = run_training(tmp_path, stopper=PlateauStopping(advise_only=True))
    assert f"Plateau at step {uninterrupted[2].plateau_step} " in capsys.readouterr().out
    assert have_equal_weights(
        get_weights(trainer), get_weights(fit(tmp_path, module=DeterministicModule(), max_steps=MAX_STEPS))
    )
    assert not list(tmp_path.rglob("*.ckpt"))


def test_the_cooldown_does_not_end_before_min_steps(tmp_path):
    trainer, _, stopper = run_training(tmp_path, min_steps=57)
    assert (stopper.plateau_step, trainer.global_step) == (45, 57)


def test_training_continues_if_stopping_saves_less_than_ten_percent(tmp_path):
    assert run_training(tmp_path, min_steps=66)[0].global_step == MAX_STEPS


def test_a_schedule_too_sparse_to_stop_causes_a_warning_at_the_start(tmp_path):
    with pytest.warns(UserWarning, match="can never stop this run"), pytest.raises(SimulatedCrash):
        fit(
            tmp_path,
            build_callback(steps=[4_000, 8_000, 12_000]),
            PlateauStopping(),
            StepActionCallback(0),
            max_steps=12_000,
        )


class MetricLoggingModule(ValidatedModule):
    def __init__(self, level):
        super().__init__()
        self.level = level

    def training_step(self, batch, batch_idx):
        self.log("skill", self.level(self.global_step) + 1e-5 * (self.global_step % 7))
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", 2 - self.level(self.global_step))


@pytest.mark.parametrize("monitor", [{"monitor": "val_loss"}, {"monitor": "skill", "mode": "max"}])
@pytest.mark.parametrize(("level", "stops"), [(compute_saturating_score, True), (rise_linearly, False)])
def test_a_logged_metric_is_monitored_without_a_benchmark_callback(tmp_path, monitor, level, stops):
    trainer = fit(tmp_path, PlateauStopping(**monitor), module=MetricLoggingModule(level), max_steps=MAX_STEPS)
    assert (trainer.global_step < MAX_STEPS) == stops


def test_a_value_logged_only_once_is_not_a_plateau(tmp_path, capsys):
    class SingleLogModule(Module):
        def on_train_start(self):
            self.log("skill", 0.5)

    stoppers = PlateauStopping("skill", mode="max"), PlateauStopping("never_loss")
    assert fit(tmp_path, *stoppers, module=SingleLogModule(), max_steps=MAX_STEPS).global_step == MAX_STEPS
    assert "monitored 'never_loss', but nothing was logged" in capsys.readouterr().out


@pytest.mark.parametrize(
    "checkpoint_position", ["before the plateau", "the plateau's own checkpoint", "within the cooldown"]
)
def test_a_run_resumed_after_a_crash_in_the_cooldown_equals_the_uninterrupted_run(
    tmp_path, uninterrupted, checkpoint_position
):
    plateau_step = uninterrupted[2].plateau_step
    step = plateau_step - 4 if checkpoint_position == "before the plateau" else plateau_step + 1
    with pytest.raises(SimulatedCrash):
        run_training(
            tmp_path, ModelCheckpoint(tmp_path, "saved", every_n_train_steps=step), StepActionCallback(plateau_step + 4)
        )
    (path,) = tmp_path.glob("plateau*.ckpt" if "own" in checkpoint_position else "saved.ckpt")
    trainer, callback, _ = run_training(tmp_path, ckpt_path=path)
    assert have_equal_weights(get_weights(trainer), get_weights(uninterrupted[0]))
    assert get_curve_values(callback) == read_stored_curve(callback.folder) == get_curve_values(uninterrupted[1])


def test_a_stopped_run_continues_only_from_the_resume_checkpoint(tmp_path, capsys):
    stopped, _, stopper = run_training(tmp_path)
    (cooled_path,) = tmp_path.rglob("cooled*.ckpt")
    assert run_training(tmp_path, ckpt_path=cooled_path)[0].global_step == stopped.global_step
    assert "has already stopped" in capsys.readouterr().out
    resumed, callback, _ = run_training(
        tmp_path, ckpt_path=stopper.resume_path, max_steps=(final_step := stopped.global_step + 9)
    )
    assert have_equal_weights(
        get_weights(resumed), get_weights(fit(tmp_path, module=DeterministicModule(), max_steps=final_step))
    )
    assert list(read_stored_curve(callback.folder)) == sorted({*range(0, final_step, 3), final_step})


def test_an_evaluation_interrupted_by_sigterm_still_leads_to_the_same_stop(tmp_path, uninterrupted):
    class SigtermTask(ScriptedTask):
        def run(self, lm):
            if lm.step == uninterrupted[2].plateau_step:
                signal.raise_signal(signal.SIGTERM)
                lm.score([("The cat", " was")])
            return super().run(lm)

    with pytest.raises(SIGTERMException):
        run_training(tmp_path, ModelCheckpoint(tmp_path, "interrupted", save_on_exception=True), tasks=[SigtermTask()])
    assert have_equal_weights(
        get_weights(run_training(tmp_path, ckpt_path=tmp_path / "interrupted.ckpt")[0]), get_weights(uninterrupted[0])
    )


def test_training_continues_if_the_resume_checkpoint_cannot_be_saved(tmp_path, caplog):
    (tmp_path / "checkpoints").touch()
    assert run_training(tmp_path)[0].global_step == MAX_STEPS
    assert "could not be saved" in caplog.text
