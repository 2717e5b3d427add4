"""Hyperparameters reach the store, the reports and TensorBoard only if they are on the allowlist."""

import dataclasses
import enum
import json
from argparse import Namespace
from collections import namedtuple
from pathlib import Path

import numpy as np
import pydantic
import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger

from evalcallbacks.cli.main import main
from evalcallbacks.loggers.collection import LoggerCollection
from evalcallbacks.store.hyperparameters import filter_hyperparameters
from tests.support.lightning_runs import Module, build_callback, fit

#: As short and as word-like as a setting, so that its form cannot identify it.
PASSWORD = "hunter2"
RANDOM_KEY = "q7Zr2Lx9Vb4Nc8Tk1Wm6"
NUMERIC_PASSWORD = 90817263


class PlainConfig:
    def __init__(self):
        self.login = PASSWORD
        self.width = 8

    def __repr__(self):
        return f"PlainConfig(login={self.login})"


class SlotsConfig:
    __slots__ = ()

    def __repr__(self):
        return PASSWORD


@dataclasses.dataclass
class DataclassConfig:
    login: str = PASSWORD
    width: int = 8


class PydanticConfig(pydantic.BaseModel):
    login: str = PASSWORD
    width: int = 8


TupleConfig = namedtuple("TupleConfig", ["login", "width"])
CONFIG_OBJECTS = [
    PlainConfig(),
    DataclassConfig(),
    PydanticConfig(),
    TupleConfig(PASSWORD, 8),
    Namespace(login=PASSWORD, width=8),
]
SECRETS = {
    **dict.fromkeys(["wandb_key", "api-key", "apiKey", "pw", "pat", "cookie", "comet", "kennwort", "密码"], PASSWORD),
    **dict.fromkeys(["token", "github_token", "pad_token", "model_key", "secret_name", "notes"], PASSWORD),
    "headers": {"Authorization": f"Bearer {PASSWORD}", "X-Custom": PASSWORD},
    "header_pairs": [("Authorization", PASSWORD)],
    "credentials": {"name": PASSWORD},
    "argv": ["--password", PASSWORD],
    "database": f"postgresql://user:{PASSWORD}@db.invalid/runs",
    "unescaped_url": f"postgresql://user:1/{PASSWORD}@db.invalid/runs",
    "repository_url": f"https://{PASSWORD}@git.invalid/data",
    "data_url": f"https://storage.invalid/train.txt?sig={PASSWORD}",
    "data_path": f"s3://bucket/train.txt?X-Amz-Signature={PASSWORD}",
    "fragment_url": f"https://storage.invalid/#{PASSWORD}",
    "webhook_url": f"https://hooks.invalid/services/{PASSWORD}",
    "connection_name": f"Server=db;Pwd={PASSWORD}",
    "remote_path": f"user:{PASSWORD}@host:/data",
    "signed_path": Path(f"https://storage.invalid/a?sig={PASSWORD}"),
    "run_name": RANDOM_KEY,
    "experiment": f"sk-ant-{PASSWORD}",
    "tags": [f"Bearer {PASSWORD}"],
    "project": f"{NUMERIC_PASSWORD}-aaaa-4bbb-8ccc-dddddddddddd",
    "quotas": {RANDOM_KEY: 3},
    "raw": PASSWORD.encode(),
    "array": np.array([PASSWORD]),
    "scalar": np.str_(PASSWORD),
    "unordered": {PASSWORD},
    "db_password": NUMERIC_PASSWORD,
    "pin": NUMERIC_PASSWORD,
    "api_key": NUMERIC_PASSWORD,
    "slots": SlotsConfig(),
    "error": ValueError(PASSWORD),
    **{f"config_{index}": config for index, config in enumerate(CONFIG_OBJECTS)},
}
SETTINGS = {
    "tokens_per_batch": 524_288,
    "max_tokens": 65_536,
    "flops_per_token": 6_000_000,
    "pad_token_id": 50_256,
    "eos_token": "<|endoftext|>",
    "pad_token": "[PAD]",
    "num_key_value_heads": 8,
    "d_key": 64,
    "use_auth_token": True,
    "learning_rate": 3e-4,
    "betas": [0.9, 0.95],
    "clip": None,
    "optimizer": "AdamW",
    "lr_scheduler_type": "cosine_with_restarts",
    "hidden_act": "silu",
    "decay": "linear",
    "precision": "bf16-mixed",
    "tokenizer": "gpt2",
    "model_name_or_path": "meta-llama/Llama-3.2-1B-Instruct",
    "architectures": ["GPT2LMHeadModel"],
    "target_modules": ["q_proj", "v_proj"],
    "data": {"path": "data/TinyStoriesV2-GPT4-train.txt", "shards": "s3://corpus/train/part-00001.bin"},
    "学习率": 0.1,
}


def assert_no_secret(text):
    for secret in (PASSWORD, RANDOM_KEY, NUMERIC_PASSWORD):
        assert str(secret) not in text


@pytest.mark.parametrize("name", SECRETS)
def test_secret_is_hidden(name):
    assert_no_secret(str(filter_hyperparameters({name: SECRETS[name]})))


def test_ordinary_settings_are_unchanged():
    assert filter_hyperparameters(SETTINGS) == SETTINGS


@pytest.mark.parametrize("config", CONFIG_OBJECTS)
def test_config_object_keeps_its_safe_fields(config):
    assert filter_hyperparameters({"config": config}) == {"config": {"login": "(hidden)", "width": 8}}


def test_other_values_become_json_data_and_filtering_is_idempotent():
    recursive = Namespace(width=np.int64(8))
    recursive.parent = recursive
    values = {
        "enum": enum.Enum("Kind", {"FAST": PASSWORD}).FAST,
        "compute": torch.bfloat16,
        "factory": torch.optim.SGD,
        "network": torch.nn.Linear(1, 1),
        "scale": torch.tensor(0.5),
        "cache": Path("cache/run"),
        "endpoint": f"https://user:{PASSWORD}@api.invalid:8443/v1",
        "recursive": recursive,
    }
    expected = {
        "enum": "<Kind.FAST>",
        "compute": "torch.bfloat16",
        "factory": "<class SGD>",
        "network": "<Linear object>",
        "scale": 0.5,
        "cache": "cache/run",
        "endpoint": "https://api.invalid:8443",
        "recursive": {"width": 8, "parent": "<Namespace object>"},
    }
    assert json.loads(json.dumps(filter_hyperparameters(values))) == expected
    assert filter_hyperparameters(expected) == expected


def test_no_secret_reaches_the_store_or_a_report(tmp_path, capsys):
    module = Module()
    module.save_hyperparameters(SECRETS | SETTINGS)
    callback = build_callback(steps=[])
    fit(tmp_path, callback, module=module, max_steps=1)
    capsys.readouterr()
    assert main(["report", str(tmp_path), "--json", "--out", str(tmp_path / "page.html")]) == 0
    stored = (callback.folder / "run.json").read_text("utf-8")
    for text in (capsys.readouterr().out, (tmp_path / "page.html").read_text("utf-8"), stored):
        assert_no_secret(text)
        assert "cosine_with_restarts" in text


def test_no_secret_reaches_tensorboard_hparams(tmp_path):
    logger = TensorBoardLogger(tmp_path)
    collection = LoggerCollection([logger])
    collection.declare_hparams_metrics(["quiz/accuracy"], SECRETS | SETTINGS)
    collection.finish(0, {}, {}, SECRETS | SETTINGS)
    logger.experiment.close()
    events = b"".join(path.read_bytes() for path in tmp_path.rglob("events.*")).decode("latin-1")
    assert_no_secret(events)
    assert "cosine_with_restarts" in events
