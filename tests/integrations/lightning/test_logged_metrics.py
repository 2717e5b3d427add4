"""`PlateauStopping` on the metrics that a module logs with `self.log`."""

import pytest

from evalcallbacks import PlateauStopping, SetupError
from tests.support.lightning_runs import ValidatedModule, compute_saturating_score, fit


class MetricLoggingModule(ValidatedModule):
    def __init__(self, loader_count=1, **metric_functions):
        super().__init__()
        self.loader_count = loader_count
        self.metric_functions = metric_functions

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log_dict(
            {name: get_value(self.global_step) for name, get_value in self.metric_functions.items()}, batch_size=1
        )

    def val_dataloader(self):
        return [super().val_dataloader()] * self.loader_count


def train_and_get_final_step(directory, stopper, module):
    return fit(directory, stopper, module=module, max_steps=72, val_check_interval=2).global_step


def compute_converging_loss(step):
    return 2 - compute_saturating_score(step)


@pytest.mark.parametrize(
    ("loss", "stops"), [(compute_converging_loss, True), (lambda step: 3 * (step + 1) ** -0.3, False)]
)
def test_a_loss_monitored_with_a_score_is_still_minimized(tmp_path, loss, stops):
    stopper = PlateauStopping(["val_loss", "val_acc"], mode="max")
    assert (
        train_and_get_final_step(
            tmp_path, stopper, MetricLoggingModule(val_loss=loss, val_acc=compute_saturating_score)
        )
        < 72
    ) == stops


def test_mode_max_is_rejected_for_a_single_loss(tmp_path):
    with pytest.raises(SetupError, match="'val_loss' is a loss by its name"):
        train_and_get_final_step(
            tmp_path, PlateauStopping("val_loss", mode="max"), MetricLoggingModule(val_loss=compute_converging_loss)
        )


def test_a_constant_score_is_not_a_plateau(tmp_path):
    assert (
        train_and_get_final_step(
            tmp_path, PlateauStopping("val_acc", mode="max"), MetricLoggingModule(val_acc=lambda step: 0.25)
        )
        == 72
    )


def test_the_metric_of_one_of_several_validation_loaders_is_monitored(tmp_path):
    assert (
        train_and_get_final_step(
            tmp_path,
            PlateauStopping("val_loss/dataloader_idx_1"),
            MetricLoggingModule(2, val_loss=compute_converging_loss),
        )
        < 72
    )


def test_an_unknown_metric_that_passes_the_sanity_check_is_reported_at_the_first_validation(tmp_path, capsys):
    fit(
        tmp_path,
        PlateauStopping("val_loss"),
        module=MetricLoggingModule(2, val_loss=compute_converging_loss),
        val_check_interval=2,
    )
    assert capsys.readouterr().out.count("Validation logs val_loss/dataloader_idx_0, val_loss/dataloader_idx_1.") == 1


def test_a_numeric_monitor_is_rejected():
    with pytest.raises(SetupError, match=r"monitor must be a tag .*got 0\.02"):
        PlateauStopping(0.02)
