"""The private attributes of Lightning's loggers and of `SummaryWriter` that this package uses still exist."""

import csv
import importlib

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

from evalcallbacks.loggers.compat import get_existing_writer, get_tag_prefix, has_default_hp_metric
from evalcallbacks.loggers.failures import guard_logger_writes
from evalcallbacks.loggers.tensorboard import flush_or_reset_writer


@pytest.fixture(params=["lightning.pytorch", "lightning.fabric", "pytorch_lightning"])
def loggers(request):
    return importlib.import_module(f"{request.param}.loggers")


def raise_os_error():
    raise OSError("disk full")


def test_tensorboard_logger_settings_are_read(loggers, tmp_path):
    default = loggers.TensorBoardLogger(tmp_path)
    custom = loggers.TensorBoardLogger(tmp_path, prefix="eval", default_hp_metric=False)
    assert (get_tag_prefix(default), has_default_hp_metric(default)) == ("", True)
    assert (get_tag_prefix(custom), has_default_hp_metric(custom)) == ("eval-", False)


@pytest.mark.parametrize("class_name", ["TensorBoardLogger", "CSVLogger"])
def test_the_writer_is_returned_only_once_it_exists(loggers, class_name, tmp_path):
    logger = getattr(loggers, class_name)(tmp_path)
    assert get_existing_writer(logger) is None
    assert logger.experiment is get_existing_writer(logger)
    logger.finalize("success")


def test_csv_rows_that_cannot_be_saved_are_discarded(loggers, tmp_path, monkeypatch):
    logger = loggers.CSVLogger(tmp_path)
    logger.log_metrics({"score": 1}, step=1)
    with monkeypatch.context() as patch:
        patch.setattr(logger.experiment, "save", raise_os_error)
        with guard_logger_writes([logger], "The write failed"):
            logger.log_metrics({"score": 2}, step=2)
    logger.save()
    rows = csv.DictReader(next(tmp_path.rglob("metrics.csv")).read_text().splitlines())
    assert [row["step"] for row in rows] == ["1"]


def test_a_summary_writer_opens_a_new_file_after_a_failed_flush(tmp_path, monkeypatch):
    writer = SummaryWriter(tmp_path)
    failed_file_writer = writer._get_file_writer()
    assert list(writer.all_writers.values()) == [writer.file_writer] == [failed_file_writer]
    monkeypatch.setattr(failed_file_writer, "flush", raise_os_error)
    with pytest.raises(OSError, match="disk full"):
        flush_or_reset_writer(writer)
    writer.add_scalar("score", 1, 5)
    writer.close()
    failed_file_writer.close()
    assert [event.step for event in EventAccumulator(str(tmp_path)).Reload().Scalars("score")] == [5]
