"""One curve scores one kind of weights, and a ranked checkpoint holds the weights that were scored."""

import math
import signal

import pytest
import torch
from lightning.fabric.plugins.environments import SLURMEnvironment
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, EMAWeightAveraging, LambdaCallback, ModelCheckpoint

from evalcallbacks import BestCheckpoint, Perplexity, SetupError, Tracker
from tests.integrations.lightning.test_fault_tolerance import build_module_with_evaluation_hook
from tests.support.lightning_runs import (
    Module,
    ValidatedModule,
    build_callback,
    build_gpt,
    build_token_windows,
    fit,
    get_curve_values,
    have_equal_weights,
    read_stored_curve,
)
from tests.support.tiny_models import build_tiny_tokenizer

TAG = "text/perplexity"
DOCUMENT = "Once upon a time there was a little cat."


def create_benchmark(**options):
    return build_callback([Perplexity([DOCUMENT], name="text")], **options)


def compute_perplexity(state_dict):
    """Return the expected perplexity, computed without evalcallbacks."""
    model = build_gpt()
    model.load_state_dict({name.removeprefix("gpt."): tensor for name, tensor in state_dict.items()})
    ids = torch.tensor([0, *build_tiny_tokenizer().encode(DOCUMENT).ids])
    return pytest.approx(
        math.exp(torch.nn.functional.cross_entropy(model(ids[None, :-1])[0], ids[1:]).item()), rel=1e-4
    )


def assert_holds_scored_weights(checkpointer):
    assert float(checkpointer.best_model_score) == compute_perplexity(
        torch.load(checkpointer.best_model_path)["state_dict"]
    )


class MovingAverage:
    def __init__(self):
        self.average = build_gpt()

    def update(self, module):
        for average, parameter in zip(self.average.parameters(), module.parameters(), strict=True):
            average.data.lerp_(parameter.data, 0.1)

    def swap(self, module):
        for average, parameter in zip(self.average.parameters(), module.parameters(), strict=True):
            average.data, parameter.data = parameter.data, average.data


class AveragingCallback(MovingAverage, Callback):
    def on_train_batch_end(self, trainer, module, *_):
        self.update(module)

    def on_validation_start(self, trainer, module):
        self.swap(module)

    on_validation_end = on_train_end = on_validation_start


class AveragingModule(ValidatedModule):
    """Swaps before the first callback hook of a validation, and back after the last."""

    def __init__(self):
        super().__init__()
        self.moving_average = MovingAverage()

    def on_train_batch_end(self, *_):
        self.moving_average.update(self)

    def on_validation_model_eval(self):
        self.moving_average.swap(self)

    on_validation_end = on_validation_model_eval


class AverageSavingCallback(AveragingCallback):
    def on_save_checkpoint(self, trainer, module, checkpoint):
        checkpoint["state_dict"] = self.average.state_dict(prefix="gpt.")

    def on_load_checkpoint(self, trainer, module, checkpoint):
        self.loaded_average = checkpoint["state_dict"]


@pytest.mark.parametrize(
    ("module_class", "callback_class"),
    [(ValidatedModule, AveragingCallback), (AveragingModule, Callback), (ValidatedModule, AverageSavingCallback)],
)
def test_a_users_average_enters_neither_the_curve_nor_a_ranked_checkpoint(tmp_path, module_class, callback_class):
    fit(tmp_path, reference := create_benchmark(every_n_steps=1), module=ValidatedModule(), val_check_interval=2)
    checkpointers = ModelCheckpoint(tmp_path, monitor=TAG), BestCheckpoint(TAG)
    callback = create_benchmark(steps=[3])
    fit(tmp_path, callback_class(), callback, *checkpointers, module=module_class(), val_check_interval=2, max_epochs=1)
    assert get_curve_values(callback, TAG) == pytest.approx(
        {step: get_curve_values(reference, TAG)[step] for step in (0, 2, 3, 4)}
    )
    for checkpointer in checkpointers:
        assert_holds_scored_weights(checkpointer)


def test_a_users_callback_loads_its_own_average_from_a_ranked_checkpoint(tmp_path):
    checkpointer = ModelCheckpoint(tmp_path, monitor=TAG, every_n_train_steps=4)
    first = AverageSavingCallback()
    first.on_train_end = None
    fit(tmp_path, first, create_benchmark(), checkpointer, max_steps=4)
    fit(tmp_path, second := AverageSavingCallback(), create_benchmark(), ckpt_path=checkpointer.best_model_path)
    assert have_equal_weights(second.loaded_average, first.average.state_dict(prefix="gpt."))


def test_a_late_stop_is_scored_and_saved_before_a_users_average_overwrites_the_weights(tmp_path):
    expected = compute_perplexity(fit(tmp_path, max_steps=4).lightning_module.state_dict())
    late_stop = LambdaCallback(on_train_epoch_end=lambda trainer, _: setattr(trainer, "should_stop", True))
    fit(tmp_path, AveragingCallback(), callback := create_benchmark(steps=[]), best := BestCheckpoint(TAG), late_stop)
    assert get_curve_values(callback, TAG)[4] == expected
    assert_holds_scored_weights(best)


def test_model_checkpoint_cannot_rank_averaged_weights_by_raw_scores(tmp_path):
    with pytest.raises(SetupError, match=r"ModelCheckpoint.*averaged=True"):
        fit(tmp_path, create_benchmark(), ModelCheckpoint(monitor=TAG), EMAWeightAveraging())


@pytest.mark.parametrize(("averaged", "weights_only"), [(True, False), (True, True), (False, True)])
def test_model_checkpoint_under_weight_averaging_holds_the_scored_weights(tmp_path, averaged, weights_only):
    checkpointer = ModelCheckpoint(tmp_path, monitor=TAG, every_n_train_steps=3, save_weights_only=weights_only)
    fit(tmp_path, create_benchmark(averaged=averaged), checkpointer, EMAWeightAveraging(decay=0.9))
    assert_holds_scored_weights(checkpointer)


@pytest.mark.parametrize("module_class", [Module, ValidatedModule])
def test_an_average_that_is_updated_at_the_end_of_an_epoch_is_scored_after_the_update(tmp_path, module_class):
    checkpointers = ModelCheckpoint(tmp_path, monitor=TAG), BestCheckpoint(TAG)
    averager = EMAWeightAveraging(decay=0.5, update_starting_at_epoch=0)
    callback = create_benchmark(every_n_steps=4, averaged=True)
    trainer = fit(tmp_path, callback, *checkpointers, averager, module=module_class(), max_epochs=2)
    assert get_curve_values(callback, TAG)[8] == compute_perplexity(trainer.lightning_module.state_dict())
    for checkpointer in checkpointers:
        assert_holds_scored_weights(checkpointer)


def test_an_average_that_has_not_started_is_not_scored_ranked_or_stopped_on(tmp_path):
    checkpointer = ModelCheckpoint(tmp_path, monitor=TAG, every_n_train_steps=2)
    callback = create_benchmark(every_n_steps=2, averaged=True)
    averager = EMAWeightAveraging(decay=0.5, update_starting_at_step=12)
    fit(tmp_path, callback, checkpointer, EarlyStopping(TAG, patience=2), averager, max_steps=16)
    assert list(get_curve_values(callback, TAG)) == list(read_stored_curve(callback.folder, "text")) == [0, 14, 16]
    assert_holds_scored_weights(checkpointer)


def test_a_resume_that_scores_other_weights_starts_a_new_curve(tmp_path, capsys):
    for averaged, last_step, path in (False, 2, None), (True, 4, tmp_path / "last.ckpt"):
        callback = create_benchmark(every_n_steps=1, averaged=averaged)
        checkpointer = ModelCheckpoint(tmp_path, "last", every_n_train_steps=2)
        fit(tmp_path, callback, checkpointer, EMAWeightAveraging(), max_steps=last_step, ckpt_path=path)
    assert list(get_curve_values(callback, TAG)) == list(read_stored_curve(callback.folder, "text")) == [2, 3, 4]
    assert "the averaged, not the raw weights" in capsys.readouterr().out


class ScheduleFreeModule(Module):
    def __init__(self, optimizer_name="AdamWScheduleFree"):
        super().__init__()
        schedulefree = pytest.importorskip("schedulefree")
        if optimizer_name == "ScheduleFreeWrapper":
            self.optimizer = schedulefree.ScheduleFreeWrapper(torch.optim.RMSprop(self.parameters(), lr=0.02))
        else:
            self.optimizer = getattr(schedulefree, optimizer_name)(self.parameters(), lr=0.05)

    def configure_optimizers(self):
        return self.optimizer

    def on_train_start(self):
        self.optimizer.train()


@pytest.mark.parametrize(
    ("optimizer_name", "averaged"),
    [("AdamWScheduleFree", False), ("AdamWScheduleFree", True), ("SGDScheduleFree", False)],
)
def test_a_schedule_free_optimizer_is_scored_in_eval_mode_and_trains_identically(tmp_path, optimizer_name, averaged):
    reference = fit(tmp_path, module=ScheduleFreeModule(optimizer_name)).lightning_module
    checkpointers = ModelCheckpoint(tmp_path, monitor=TAG, every_n_train_steps=3), BestCheckpoint(TAG)
    callback = create_benchmark(every_n_steps=2, averaged=averaged)
    module = fit(tmp_path, callback, *checkpointers, module=ScheduleFreeModule(optimizer_name)).lightning_module
    assert have_equal_weights(module.state_dict(), reference.state_dict())
    reference.optimizer.eval()
    assert get_curve_values(callback, TAG)[6] == compute_perplexity(reference.state_dict())
    for checkpointer in checkpointers:
        assert_holds_scored_weights(checkpointer)


def test_tracker_scores_a_schedule_free_optimizer_in_eval_mode_and_trains_identically(tmp_path):
    def train(module, after_step):
        module.optimizer.train()
        for step in range(1, 5):
            module.loss(build_token_windows()[step : step + 4]).backward()
            module.optimizer.step()
            module.optimizer.zero_grad()
            after_step(step)

    train(reference := ScheduleFreeModule(), lambda step: None)
    module = ScheduleFreeModule()
    tasks = [Perplexity([DOCUMENT], name="text")]
    with Tracker(module.gpt, build_tiny_tokenizer(), tasks, every_n_steps=1, dirpath=tmp_path, loggers=[]) as tracker:
        train(module, tracker.update)
    assert have_equal_weights(module.state_dict(), reference.state_dict())
    reference.optimizer.eval()
    assert get_curve_values(tracker, TAG)[4] == compute_perplexity(reference.state_dict())


@pytest.mark.parametrize("requeue_signal", [signal.SIGUSR1, signal.SIGUSR2])
def test_the_requeue_signal_in_an_evaluation_saves_unswapped_weights(tmp_path, monkeypatch, requeue_signal):
    commands = []
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr("lightning.pytorch.trainer.connectors.signal_connector.call", commands.append)
    checkpointer = ModelCheckpoint(tmp_path, every_n_train_steps=4)
    reference = create_benchmark(every_n_steps=2, averaged=True)
    fit(tmp_path / "reference", reference, checkpointer, EMAWeightAveraging(decay=0.9))

    class SingleProcessSlurm(SLURMEnvironment):
        def world_size(self):
            return 1

    signals = [requeue_signal]
    module = build_module_with_evaluation_hook(4, lambda _: signal.raise_signal(signals.pop()) if signals else None)
    callback = create_benchmark(every_n_steps=2, averaged=True)
    environment = SingleProcessSlurm(requeue_signal=requeue_signal)
    fit(tmp_path, callback, EMAWeightAveraging(decay=0.9), module=module, plugins=[environment])
    assert commands == [["scontrol", "requeue", "7"]]
    actual = torch.load(tmp_path / "hpc_ckpt_1.ckpt")
    expected = torch.load(checkpointer.best_model_path)
    for key in ("state_dict", "current_model_state"):
        assert have_equal_weights(actual[key], expected[key])
    assert get_curve_values(callback, TAG) == get_curve_values(reference, TAG)
