"""The reference GPT and its learning rate schedules."""

import inspect

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.cli import LightningCLI

from evalcallbacks import LanguageModel
from evalcallbacks.tinylm.model import GPT, apply_rotary_embedding, build_rotary_tables
from evalcallbacks.tinylm.module import compute_lr_factor
from tests.support.tiny_models import TEXT, build_seeded, build_tiny_tokenizer


@pytest.fixture(scope="module")
def model():
    gpt = build_seeded(GPT, 352, 32, 2, 2, 64).eval()
    with torch.no_grad():
        for block in gpt.blocks:
            block.attention_in.weight[:64] *= 15  # Sharp attention, so that a wrong position changes the logits.
        gpt.norm.weight *= 10
    return gpt


def test_attention_is_causal(model):
    ids = torch.arange(10)[None]
    before = model(ids)
    after = model(ids.index_fill(1, torch.tensor([6]), 99))
    assert torch.equal(before[:, :6], after[:, :6])
    assert not torch.allclose(before[:, 7], after[:, 7])


def test_rotation_is_multiplication_by_a_complex_phase():
    x = build_seeded(torch.randn, 1, 5, 2, 8)
    angles = torch.arange(5)[:, None, None] / torch.tensor([1.0, 10.0, 100.0, 1000.0])
    expected = torch.complex(x[..., :4], x[..., 4:]) * torch.exp(1j * angles)
    torch.testing.assert_close(
        apply_rotary_embedding(x, *build_rotary_tables(5, 8)), torch.cat([expected.real, expected.imag], dim=-1)
    )


def test_the_native_backend_is_selected_and_matches_the_plain_backend(model):
    native, plain = (LanguageModel(model, build_tiny_tokenizer(), way=backend) for backend in (None, "plain"))
    pairs = [(text[:30], ending) for text in TEXT for ending in (" some milk.", " some rain", " it")]
    assert native.score(pairs) == pytest.approx(plain.score(pairs), abs=1e-4)
    options = {"samples": 2, "max_new_tokens": 6, "temperature": 0.8}
    assert native.generate(["The cat", "Tom and"], **options) == plain.generate(["The cat", "Tom and"], **options)
    assert native.way == "native"


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [("constant", [0.5, 1, 1, 1]), ("cosine", [0.5, 1, 0.5, 0.0302]), ("wsd", [0.5, 1, 1, 0.5])],
)
def test_each_schedule_matches_its_expected_factors(schedule, factors):
    actual = [compute_lr_factor(schedule, step, warmup_steps=10, max_steps=100) for step in (4, 10, 55, 90)]
    assert actual == pytest.approx(factors, abs=1e-4)


def test_the_private_lightning_names_that_the_reference_trainer_uses_exist():
    assert LightningModule()._trainer is None
    assert list(inspect.signature(LightningCLI._instantiate_trainer).parameters) == ["self", "config", "callbacks"]
    loop_state = Trainer(accelerator="cpu", logger=False).fit_loop.state_dict()
    assert "_batches_that_stepped" in loop_state["epoch_loop.state_dict"]
