"""All uses of the private attributes of Lightning's and Fabric's loggers."""

from typing import Any


def get_tag_prefix(logger: Any) -> str:
    """Return the string that `logger.log_metrics` prepends to each tag."""
    return f"{logger._prefix}{logger.LOGGER_JOIN_CHAR}" if logger._prefix else ""


def has_default_hp_metric(logger: Any) -> bool:
    """Return the `default_hp_metric` argument of a `TensorBoardLogger`."""
    return bool(logger._default_hp_metric)


def get_existing_writer(logger: Any) -> Any:
    """Return `logger.experiment`, or None if accessing that would create it."""
    return logger._experiment


class TensorBoardLogger:
    """A minimal substitute for Lightning's class of the same name. It creates no file before the first write."""

    _prefix = ""
    _default_hp_metric = True
    _experiment: Any = None

    def __init__(self, log_dir: str) -> None:
        self.log_dir = log_dir

    @property
    def experiment(self) -> Any:
        from torch.utils.tensorboard import SummaryWriter

        self._experiment = self._experiment or SummaryWriter(self.log_dir)
        return self._experiment

    def log_metrics(self, metrics: dict[str, float], step: int) -> None:
        for tag, value in metrics.items():
            self.experiment.add_scalar(tag, value, step)

    def finalize(self, status: str) -> None:
        if self._experiment is not None:
            self._experiment.close()
