import io
import subprocess
import sys

import pytest
import torch
from lightning.fabric import Fabric
from lightning.fabric.loggers import CSVLogger

from evalcallbacks import SetupError, Tracker
from evalcallbacks.reports.store import open_run
from tests.support.lightning_runs import (
    DeterministicModule,
    Module,
    ScriptedTask,
    SimulatedCrash,
    build_callback,
    build_real_tasks,
    build_token_windows,
    compute_saturating_score,
    fit,
    get_curve_values,
    have_equal_weights,
    read_stored_curve,
)
from tests.support.tiny_models import build_tiny_tokenizer


def run_training_steps(module, optimizer, steps, backward=torch.Tensor.backward):
    """Run the steps of `DeterministicModule` in a plain loop."""
    data = build_token_windows()
    for step in steps:
        start = (step - 1) % 12
        backward(Module.loss(module, data[start : start + 4]))
        optimizer.step()
        optimizer.zero_grad()
        yield step


def test_plain_loop_matches_the_callback_in_curves_store_and_weights(tmp_path):
    trainer = fit(
        tmp_path / "lightning", callback := build_callback(build_real_tasks(), steps=[4]), module=DeterministicModule()
    )
    module = Module()
    with Tracker(
        module.gpt, build_tiny_tokenizer(), build_real_tasks(), steps=[4], dirpath=tmp_path / "plain"
    ) as tracker:
        due = [tracker.update(step) for step in run_training_steps(module, module.configure_optimizers(), range(1, 7))]
    assert due == [False, False, False, True, False, False]
    assert have_equal_weights(module.state_dict(), trainer.model.state_dict())
    assert get_curve_values(tracker, "quiz/bits_per_byte") == pytest.approx(
        get_curve_values(callback, "quiz/bits_per_byte"), rel=1e-5
    )
    assert read_stored_curve(open_run(tmp_path / "plain").folder, "tries") == read_stored_curve(
        callback.folder, "tries"
    )
    assert list(tracker.folder.glob("*tfevents*"))


def test_fabric_precision_and_loggers_are_used(tmp_path):
    fabric = Fabric(accelerator="cpu", precision="bf16-mixed", loggers=CSVLogger(tmp_path))
    module = Module()
    dtypes = set()
    module.gpt.blocks[0].mlp[0].register_forward_hook(lambda layer, _, out: dtypes.add(out.dtype))
    module.gpt, optimizer = fabric.setup(module.gpt, module.configure_optimizers())
    with Tracker(
        module.gpt, build_tiny_tokenizer(), build_real_tasks(), last_step=2, dirpath=tmp_path, fabric=fabric
    ) as tracker:
        for step in run_training_steps(module, optimizer, [1, 2], fabric.backward):
            tracker.update(step)
    fabric.logger.save()
    assert dtypes == {torch.bfloat16}
    assert len((tmp_path / "lightning_logs/version_0/metrics.csv").read_text().splitlines()) == 1 + 3


def create_tracker(directory, **options):
    return Tracker(Module().gpt, build_tiny_tokenizer(), [ScriptedTask()], dirpath=directory, loggers=[], **options)


def test_plateau_is_detected(tmp_path):
    with create_tracker(tmp_path, last_step=72) as tracker:
        plateau_step = next(step for step in range(1, 73) if tracker.update(step) and tracker.plateau())
        with pytest.raises(SetupError, match="no task produces 'loss'"):
            tracker.plateau("loss")
    assert compute_saturating_score(72) - compute_saturating_score(plateau_step) < 0.02
    assert tracker.verdicts["skill/accuracy"].stop


def test_state_dict_resumes_a_run(tmp_path):
    file = io.BytesIO()

    def run_until_crash():
        with create_tracker(tmp_path, every_n_steps=2) as tracker:
            tracker.update(2)
            torch.save(tracker.state_dict(), file)
            tracker.update(4)
            raise SimulatedCrash

    with pytest.raises(SimulatedCrash):
        run_until_crash()
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    with create_tracker(tmp_path, every_n_steps=3, state=state) as tracker:
        tracker.update(3)
    assert list(get_curve_values(tracker)) == list(read_stored_curve(open_run(tmp_path).folder)) == [0, 2, 3]


def test_plateau_requires_saving_10_percent_of_the_steps_after_the_cooldown(tmp_path):
    with create_tracker(tmp_path, last_step=100, every_n_steps=5) as tracker:
        decisions = {
            step: (bool(tracker.plateau()), bool(tracker.plateau(cooldown=0)))
            for step in range(1, 101)
            if tracker.update(step) and step >= 80
        }
    assert decisions == {
        80: (True, True),
        85: (False, True),
        90: (False, True),
        95: (False, False),
        100: (False, False),
    }


@pytest.mark.parametrize(("name", "value"), [("min_gain", 2), ("last_step", -1)])
def test_argument_out_of_range_is_rejected(tmp_path, name, value):
    with pytest.raises(SetupError, match=f"{name} .*{value}"):
        create_tracker(tmp_path, **{name: value})


def test_update_outside_the_with_block_is_rejected(tmp_path):
    with pytest.raises(SetupError, match="inside `with Tracker"):
        create_tracker(tmp_path).update(1)


def test_importing_tracker_loads_no_lightning_module():
    script = "import sys; from evalcallbacks import Tracker; print([m for m in sys.modules if 'lightning' in m])"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "[]\n"
