"""Fails when Lightning removes a private attribute that the package uses."""

from importlib import import_module
from operator import attrgetter

import pytest
import torch
from lightning.fabric import Fabric
from torch.utils.data import DataLoader

from evalcallbacks.integrations.lightning import compat

PRIVATE_ATTRIBUTES = {
    "Trainer": [
        "fit_loop._can_stop_early",
        "fit_loop._data_fetcher",
        "fit_loop.epoch_loop._num_ready_batches_reached",
        "_accelerator_connector.cluster_environment",
        "_signal_connector.received_sigterm",
    ],
    "LightningModule": ["_log_hyperparams"],
    "LightningDataModule": ["_log_hyperparams"],
    "callbacks.ModelCheckpoint": [
        "_every_n_train_steps",
        "_train_time_interval",
        "_should_save_on_train_epoch_end",
        "_save_topk_checkpoint",
    ],
    "callbacks.EarlyStopping": ["_check_on_train_epoch_end"],
    "callbacks.WeightAveraging": ["_average_model", "_latest_update_epoch"],
}


@pytest.fixture(params=["lightning.pytorch", "pytorch_lightning"])
def package(request):
    return import_module(request.param)


@pytest.mark.parametrize("class_name", PRIVATE_ATTRIBUTES)
def test_private_attributes_exist(package, class_name):
    options = {"Trainer": {"accelerator": "cpu", "logger": False}, "callbacks.EarlyStopping": {"monitor": "loss"}}
    instance = attrgetter(class_name)(package)(**options.get(class_name, {}))
    attrgetter(*PRIVATE_ATTRIBUTES[class_name])(instance)


@pytest.mark.parametrize(("strategy", "expected"), [("ddp_spawn", True), ("auto", False)])
def test_spawn_launcher_is_detected(package, strategy, expected):
    trainer = package.Trainer(accelerator="cpu", devices=1, strategy=strategy, logger=False)
    trainer.strategy._configure_launcher()
    assert compat.is_spawned(trainer) == expected


def test_prefetched_batch_is_found(package):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(3))

    trainer = package.Trainer(accelerator="cpu", logger=False)
    fetcher = trainer.fit_loop._data_fetcher = package.loops.fetchers._PrefetchDataFetcher()
    fetcher.setup(package.utilities.CombinedLoader(DataLoader(Stream(), batch_size=None)))
    next(iter(fetcher))
    assert compat.get_prefetched_batches(trainer) == [1]


def test_fabric_wrapper_exposes_the_module_that_tracker_unwraps():
    module = torch.nn.Linear(1, 1)
    assert Fabric(accelerator="cpu").setup(module)._forward_module is module
