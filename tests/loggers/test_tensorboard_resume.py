import time

import pytest
from lightning.pytorch.loggers import TensorBoardLogger

from tests.integrations.lightning.test_resume import resume_training, train_until_crash
from tests.support.browser import TIMEOUT_SECONDS, query_tensorboard, serve_tensorboard, wait_for_scalar
from tests.support.lightning_runs import ScriptedTask, build_callback

pytestmark = pytest.mark.slow

TAG = "skill/accuracy"


@pytest.fixture(scope="module")
def log_directory(tmp_path_factory):
    """A run that crashes after steps 5 to 7, and resumes from step 4 with other scores and fewer steps."""
    log_directory = tmp_path_factory.mktemp("resumed")
    initial_callback = build_callback([ScriptedTask(level=lambda step: 0.25)], every_n_steps=1)
    checkpoint_path = train_until_crash(
        log_directory, initial_callback, logger=TensorBoardLogger(log_directory, version=0)
    )
    time.sleep(1)  # Event files are read in the order of their names, whose timestamps have one-second resolution.
    resumed_callback = build_callback([ScriptedTask(level=lambda step: 0.75)], steps=[7])
    resume_training(
        log_directory, checkpoint_path, resumed_callback, logger=TensorBoardLogger(log_directory, version=0)
    )
    return log_directory


@pytest.mark.parametrize("load_fast", [True, False])
def test_the_real_server_shows_each_point_of_a_resumed_run_once(log_directory, load_fast):
    with serve_tensorboard(log_directory, load_fast=load_fast) as address:
        run = wait_for_scalar(address, TAG)
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while (points := query_tensorboard(address, "plugin/scalars/scalars", run=run, tag=TAG))[-1][1] < 10:
            assert time.monotonic() < deadline
            time.sleep(0.2)
    assert [(step, value) for _, step, value in points] == [*((step, 0.25) for step in range(5)), (7, 0.75), (10, 0.75)]
