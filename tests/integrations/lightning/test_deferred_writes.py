"""Results are stored on another thread and logged after the next step, unless something waits for them."""

import threading
import time

from lightning.pytorch.loggers import Logger

from evalcallbacks.store.run_store import RunStore
from tests.support.lightning_runs import StepActionCallback, build_callback, fit, read_stored_curve


class ThreadRecordingLogger(Logger):
    name = version = "recording"

    def __init__(self):
        self.threads_by_step = {}

    def log_metrics(self, metrics, step=None):
        if "evaluation/seconds" in metrics:
            self.threads_by_step[step] = threading.current_thread()

    def log_hyperparams(self, *args, **kwargs):
        pass


def delay_writes(monkeypatch, wait):
    write = RunStore.write

    def write_after_waiting(store, record):
        wait(record.step)
        write(store, record)

    monkeypatch.setattr(RunStore, "write", write_after_waiting)


def test_training_continues_while_a_result_is_being_stored(tmp_path, monkeypatch):
    reached_step_2 = threading.Event()
    logger = ThreadRecordingLogger()
    overlapped = []
    delay_writes(monkeypatch, lambda step: overlapped.append(reached_step_2.wait(60)))
    callback = build_callback(steps=[4])
    fit(tmp_path, callback, StepActionCallback(2, lambda *_: reached_step_2.set()), logger=logger)
    assert overlapped == [True] * 3
    assert list(read_stored_curve(callback.folder, "skill")) == [0, 4, 6]
    assert logger.threads_by_step == dict.fromkeys([0, 4, 6], threading.current_thread())


def test_a_checkpoint_waits_for_the_store_and_the_loggers(tmp_path, monkeypatch):
    delay_writes(monkeypatch, lambda step: time.sleep(0.1))
    callback = build_callback(every_n_steps=2)
    logger = ThreadRecordingLogger()
    observed = []

    def save_checkpoint(trainer, *_):
        trainer.save_checkpoint(tmp_path / "saved.ckpt")
        observed.extend([list(read_stored_curve(callback.folder, "skill")), list(logger.threads_by_step)])

    fit(tmp_path, callback, StepActionCallback(2, save_checkpoint), logger=logger)
    assert observed == [[0, 2], [0, 2]]


def test_on_result_finds_its_result_in_the_store(tmp_path, monkeypatch):
    delay_writes(monkeypatch, lambda step: time.sleep(0.1))
    latest_steps = []
    callback = build_callback(
        steps=[2], on_result=lambda *_: latest_steps.append(max(read_stored_curve(callback.folder, "skill")))
    )
    fit(tmp_path, callback)
    assert latest_steps == [0, 2, 6]
