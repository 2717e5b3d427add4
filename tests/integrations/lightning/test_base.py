from itertools import permutations

import pytest
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint

from evalcallbacks import BestCheckpoint, ForgettingStopping, PlateauStopping
from evalcallbacks.integrations.lightning.base import reorder_callbacks
from tests.support.lightning_runs import build_callback


@pytest.mark.parametrize("averaged", [False, True])
def test_callback_order_does_not_depend_on_the_order_of_the_list(averaged):
    benchmark = build_callback(averaged=averaged)
    expected = [EMAWeightAveraging(), benchmark] if averaged else [benchmark, EMAWeightAveraging()]
    expected += [PlateauStopping(), BestCheckpoint(), ModelCheckpoint()]
    trainer = Trainer(accelerator="cpu", logger=False)
    for callbacks in permutations(expected[:3]):
        for checkpoints in permutations(expected[3:]):  # Lightning always puts these last.
            trainer.callbacks = [*callbacks, *checkpoints]
            for _ in range(2):
                reorder_callbacks(trainer)
                assert trainer.callbacks == expected


def test_state_keys_are_those_of_version_0_1():
    class CustomStopping(PlateauStopping):
        pass

    assert build_callback(steps=[2]).state_key == "BenchmarkCallback{'tasks': ['skill'], 'steps': [2]}"
    assert PlateauStopping().state_key == "PlateauStopping{'monitor': None}"
    assert ForgettingStopping("a/b").state_key == "ForgettingStopping{'monitor': ['a/b']}"
    assert BestCheckpoint("a/b").state_key == "BestCheckpoint{'monitor': 'a/b'}"
    assert CustomStopping().state_key == f"{CustomStopping.__qualname__}{{'monitor': None}}"
