"""The callbacks under `LightningCLI`, the `pytorch_lightning` package, and Lightning's process launchers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.cli import LightningCLI

from evalcallbacks.reports.store import open_run
from tests.integrations.lightning.test_distributed import assert_same_results, build_tasks
from tests.support.lightning_runs import DeterministicModule, Module, build_callback, fit, read_stored_curve
from tests.support.ranks import LOOPBACK, TIMEOUT_SECONDS
from tests.support.tiny_models import TEXT, build_tiny_tokenizer

CONFIG = """
trainer:
  max_steps: 2
  accelerator: cpu
  enable_progress_bar: false
  logger: {class_path: CSVLogger, init_args: {save_dir: logs, name: ""}}
  callbacks:
    - class_path: evalcallbacks.BenchmarkCallback
      init_args:
        tokenizer: tokenizer.json
        model: gpt
        steps: [1]
        tasks:
          - class_path: evalcallbacks.MultipleChoice
            init_args: {items: quiz.csv, normalize: characters}
          - class_path: evalcallbacks.Probes
            init_args: {items: [{prompt: The cat, expect: [was]}], max_new_tokens: 2, stop: ["."]}
          - class_path: PassAtK
            init_args: {items: [{prompt: The cat, expect: [was]}], k: 2, samples: 2, max_new_tokens: 2}
          - class_path: evalcallbacks.Perplexity
            init_args: {text: held_out.txt}
    - class_path: evalcallbacks.PlateauStopping
      init_args: {monitor: [quiz/accuracy], min_gain: 0.05}
    - class_path: evalcallbacks.ForgettingStopping
      init_args: {monitor: quiz/accuracy}
    - class_path: evalcallbacks.BestCheckpoint
"""


class NoArgumentModule(Module):
    def __init__(self):
        super().__init__()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:PlateauStopping can never stop")
def test_callbacks_and_tasks_are_built_from_yaml_and_again_from_the_saved_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py"])
    build_tiny_tokenizer().save("tokenizer.json")
    Path("quiz.csv").write_text("context,choice_1,choice_2,answer\nThe cat,was,went,A\nTom,was,went,B\n")
    Path("held_out.txt").write_text(" ".join(TEXT))
    Path("run.yaml").write_text(CONFIG)
    for version, config in enumerate(["run.yaml", "logs/version_0/config.yaml"]):
        LightningCLI(NoArgumentModule, args=["fit", "--config", config], seed_everything_default=False)
        series = open_run(f"logs/version_{version}").series()
        assert {task: stored.steps for task, stored in series.items()} == {
            task: [0, 1, 2] for task in ("quiz", "probes", "pass_at_2", "held_out")
        }


def run_script(directory, source):
    (directory / "script.py").write_text(source)
    environment = os.environ | LOOPBACK | {"PYTHONPATH": str(Path(__file__).parents[3]), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "script.py"]
    process = subprocess.run(
        command, cwd=directory, env=environment, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


PYTORCH_LIGHTNING_SCRIPT = """
{imports}
from pytorch_lightning.loggers import TensorBoardLogger
from tests.support.lightning_runs import TrainingMixin, build_callback, fit

class Module(TrainingMixin, pl.LightningModule):
    pass

checkpointer = pl.callbacks.ModelCheckpoint("ranked", monitor="skill/accuracy", mode="max", every_n_train_steps=4)
callbacks = checkpointer, (best := BestCheckpoint()), PlateauStopping(), build_callback(every_n_steps=3)
trainer = fit(".", *callbacks, module=Module(), trainer_class=pl.Trainer, logger=TensorBoardLogger("."), max_steps=72)
assert trainer.checkpoint_callback is best, "ckpt_path='best' would load another file"
"""
EVALCALLBACKS_IMPORT = "from evalcallbacks import BestCheckpoint, PlateauStopping"
LIGHTNING_IMPORT = "import pytorch_lightning as pl"


@pytest.mark.slow
@pytest.mark.parametrize(
    "imports",
    [(EVALCALLBACKS_IMPORT, LIGHTNING_IMPORT), (LIGHTNING_IMPORT, EVALCALLBACKS_IMPORT)],
    ids=["imported last", "imported first"],
)
def test_the_pytorch_lightning_trainer_is_supported(tmp_path, imports):
    assert "Stopped on a plateau" in run_script(tmp_path, PYTORCH_LIGHTNING_SCRIPT.format(imports="\n".join(imports)))
    saved_steps = {path.name.split("-")[0]: torch.load(path)["global_step"] for path in (tmp_path / "ranked").iterdir()}
    assert {"best", "plateau", "cooled"} < saved_steps.keys()
    assert max(read_stored_curve(open_run(tmp_path).folder)) == saved_steps["cooled"] < 72


PYTORCH_LIGHTNING_CLI_SCRIPT = """
from evalcallbacks import PlateauStopping
import pytorch_lightning as pl
from pytorch_lightning.cli import LightningCLI

cli = LightningCLI(pl.LightningModule, args=["--trainer.callbacks+=evalcallbacks.PlateauStopping"], run=False)
print(any(isinstance(callback, PlateauStopping) for callback in cli.trainer.callbacks))
"""


@pytest.mark.slow
def test_the_pytorch_lightning_cli_accepts_callbacks_imported_before_it(tmp_path):
    assert run_script(tmp_path, PYTORCH_LIGHTNING_CLI_SCRIPT).strip() == "True"


LOGGING_SCRIPT = """
import logging, sys
from {package}.utilities import rank_zero_info
from evalcallbacks import BenchmarkCallback

logging.getLogger("{package}").addHandler(logging.StreamHandler(sys.stdout))
rank_zero_info("message")
"""


@pytest.mark.slow
@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_lightning_keeps_its_own_logger(tmp_path, package):
    assert run_script(tmp_path, LOGGING_SCRIPT.format(package=package)).strip() == "message"


DISTRIBUTED_SCRIPT = """
from evalcallbacks import PlateauStopping
from tests.integrations.lightning.test_distributed import build_tasks
from tests.support.lightning_runs import DeterministicModule, build_callback, fit

if __name__ == "__main__":
    callback = build_callback(build_tasks(), every_n_steps=2)
    module = DeterministicModule()
    trainer = fit(".", callback, PlateauStopping(), module=module, strategy={strategy!r}, devices=2, max_steps=4)
    if trainer.is_global_zero:
        print("history", list(callback.history["quiz/accuracy"]), "quiz/accuracy" in trainer.callback_metrics)
"""


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_only_rank_zero_prints_under_the_lightning_launchers(tmp_path, tmp_path_factory, strategy):
    output = run_script(tmp_path, DISTRIBUTED_SCRIPT.format(strategy=strategy))
    fit(
        single_process_directory := tmp_path_factory.mktemp("single_process"),
        build_callback(build_tasks(), every_n_steps=2),
        module=DeterministicModule(),
        max_steps=4,
    )
    assert_same_results(tmp_path, single_process_directory)
    assert output.count("Step 2") == 1
    assert "history [0, 2, 4] True" in output
