"""Wrote `v0_1/` with the package of commit fe7fca8: `python -m tests.stored.make_snapshots`.

Released files are never written again. A later release gets a directory of its own.
"""

import contextlib
import csv
import io
import json
import shutil
import tempfile
import threading
from pathlib import Path

import torch
from lightning.pytorch import Callback

from evalcallbacks.cli.main import main
from tests.stored import scenarios
from tests.stored.make import run_train_command
from tests.stored.snapshots import get_key_names, save_snapshot

JSON_COMMANDS = {
    "report": ["report", ".", "--json", "--out", "report.html"],
    "compare": ["compare", ".@0", ".@4", "--json"],
    "gate": ["gate", ".", "--config", "gate.yaml", "--json"],
    "rate": ["rate", ".", "--task", "judge", "--json"],
}


def run_json_command(name):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main(JSON_COMMANDS[name])
    return json.loads(output.getvalue())


def write_all_tasks():
    trainer = scenarios.fit_module(scenarios.create_all_callbacks(), max_steps=4)
    trainer.save_checkpoint("last.ckpt", weights_only=False)
    rate_command = ["rate", ".", "--task", "judge", "--sheet", "sheet.csv", "--rater", "model"]
    assert main(rate_command) == 0
    with Path("sheet.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    with Path("sheet.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([header, *([*row[:3], 4, 3, 2, 1, 0, 5] for row in rows)])
    assert main(rate_command) == 0
    Path("gate.yaml").write_text("scripted/accuracy: {at_least: 0.01}\njudge: {task: judge}\nperplexity_gap: off\n")
    key_names = {name: sorted(get_key_names(run_json_command(name))) for name in JSON_COMMANDS}
    Path("json_keys.json").write_text(json.dumps(key_names))
    Path("report.html").unlink()


def write_ungraded():
    """The grader blocks from step 4 on, so the run ends with ungraded completions."""
    grader = scenarios.LengthGrader()
    first_step_graded = threading.Event()

    def grade_or_block(question):
        if first_step_graded.is_set():
            threading.Event().wait()
        return grader(question)

    judge = scenarios.create_judge(grader=grade_or_block)
    benchmark = scenarios.create_benchmark([judge], grading_deadline=2)

    class WaitForFirstGrades(Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 1:
                benchmark.wait_for_grades(trainer)
                first_step_graded.set()

    scenarios.fit_module([benchmark, WaitForFirstGrades()], 4).save_checkpoint("last.ckpt", weights_only=False)


def write_plateau():
    """Keep only the checkpoints, and the marker file as it was during the cooldown."""
    markers = {}

    class RecordMarkers(Callback):
        def on_train_batch_start(self, *_):
            markers.update({path: path.read_bytes() for path in Path().rglob("*.stopping")})

    scenarios.fit_module(
        [*scenarios.create_plateau_callbacks(), RecordMarkers()], max_steps=scenarios.PLATEAU_MAX_STEPS
    )
    shutil.rmtree("evaluations")
    for path, content in markers.items():
        path.write_bytes(content)


def write_forgetting():
    scenarios.fit_module(scenarios.create_forgetting_callbacks(), 20).save_checkpoint("last.ckpt", weights_only=False)


def write_tracker():
    """The second run resumes from step 4, which archives the first run's step 8."""
    state = scenarios.run_tracker(scenarios.create_tracker_tasks(), 4).state_dict()
    scenarios.run_tracker(scenarios.create_tracker_tasks(), 8, state)
    torch.save(scenarios.run_tracker(scenarios.create_tracker_tasks(), 4, state).state_dict(), "tracker.pt")


def write_lm_eval():
    torch.save(scenarios.run_tracker([scenarios.create_lm_eval_task()], 4).state_dict(), "tracker.pt")
    shutil.rmtree("datasets")


def write_train_command():
    """Event files are left out, because their names hold the host name."""
    run_train_command("--trainer.max_steps", 4, "--trainer.default_root_dir", "output")
    for path in [*Path().rglob("events.out.*"), *sorted(Path().rglob("*.ckpt"))[:-1]]:
        path.unlink()
    shutil.rmtree("runs/.cache")


if __name__ == "__main__":
    for write in (
        write_all_tasks,
        write_ungraded,
        write_plateau,
        write_forgetting,
        write_tracker,
        write_lm_eval,
        write_train_command,
    ):
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            write()
            save_snapshot(write.__name__.removeprefix("write_"))
