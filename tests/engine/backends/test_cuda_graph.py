import gc

import pytest
import torch
from torch import nn

from evalcallbacks import LanguageModel
from evalcallbacks.engine.backends.cuda_graph import CudaGraphBackend
from tests.engine.backends.test_transformers import build_tiny_model
from tests.support import model_zoo as zoo
from tests.support.oracle import PROMPTS, perturb_weights
from tests.support.tiny_models import TEXT, build_seeded, build_tiny_tokenizer

pytestmark = pytest.mark.cuda

SETTINGS = {"samples": 3, "temperature": 0.8, "max_new_tokens": 12}


def build_graph_lm(model):
    return LanguageModel(model.cuda(), build_tiny_tokenizer(), way="cuda_graph")


@pytest.fixture
def replays(monkeypatch):
    """One entry per replay of a CUDA graph."""
    calls = []
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: calls.append(replay(graph)))
    return calls


@pytest.mark.parametrize(
    "build",
    [
        zoo.build_native_gpt,
        zoo.build_custom_gpt,
        lambda: perturb_weights(build_seeded(zoo.NanochatLike)),
        lambda: build_tiny_model("gpt2"),
        lambda: build_tiny_model("gemma2"),
    ],
    ids=["native", "hooked", "nanochat", "gpt2", "gemma2"],
)
def test_graph_replay_matches_cpu_samples_across_weight_updates(build, replays):
    cpu_model = build()
    model = build().cuda()
    lm = build_graph_lm(model)
    for seed in range(1, 4):
        replays.clear()
        expected = LanguageModel(perturb_weights(cpu_model, 0.02, seed), build_tiny_tokenizer()).generate(
            PROMPTS, **SETTINGS
        )
        perturb_weights(model, 0.02, seed)
        assert lm.generate(PROMPTS, **SETTINGS) == expected
    assert len(replays) == SETTINGS["max_new_tokens"] - 1


@pytest.mark.parametrize("build", [zoo.build_native_gpt, zoo.build_custom_gpt])
def test_dropping_finished_rows_captures_a_new_graph(build):
    settings = {"temperature": 1.0, "max_new_tokens": 80, "stop": ["e", "a"]}
    expected = LanguageModel(build(), build_tiny_tokenizer()).generate(TEXT * 8, **settings)
    lm = build_graph_lm(build())
    assert lm.generate(TEXT * 8, **settings) == expected
    assert len({shape[0] for shape in lm._selector.latest.warm_shapes if shape[-1] > 80}) > 1


def test_graphs_hold_no_memory_between_evaluations(replays):
    def get_memory():
        gc.collect()
        return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    model = zoo.build_native_gpt().cuda()
    # cuBLAS allocates its workspace on first use.
    LanguageModel(model, build_tiny_tokenizer(), way="plain").generate(PROMPTS, **SETTINGS)
    allocated, _ = get_memory()
    lm = build_graph_lm(model)
    usage = []
    for _ in range(5):
        lm.generate(PROMPTS, **SETTINGS)
        usage.append(get_memory())
    assert replays
    assert usage[-1] == usage[1]
    assert usage[-1][0] - allocated < 2**16
    assert not any(segment["segment_pool_id"] != (0, 0) for segment in torch.cuda.memory_snapshot())


class HostReadLayer(nn.Module):
    def forward(self, hidden):
        return hidden * (hidden.abs().max().item() >= 0)


class EventSynchronizingLayer(nn.Module):
    """The warm-up step cannot detect this synchronization, so it invalidates the capture."""

    def forward(self, hidden):
        event = torch.cuda.Event()
        event.record()
        event.synchronize()
        return hidden


@pytest.mark.parametrize("layer_type", [HostReadLayer, EventSynchronizingLayer])
def test_a_model_that_cannot_be_captured_decodes_eagerly_and_can_still_train(layer_type, replays):
    model = zoo.build_native_gpt()
    model.norm = nn.Sequential(model.norm, layer_type())
    expected = LanguageModel(zoo.build_native_gpt(), build_tiny_tokenizer()).generate(PROMPTS, **SETTINGS)
    lm = build_graph_lm(model)
    generator_state = torch.cuda.get_rng_state()
    assert [lm.generate(PROMPTS, **SETTINGS) for _ in range(2)] == [expected] * 2
    assert lm.way == "native"
    assert not replays
    assert not isinstance(lm._selector.latest, CudaGraphBackend)
    assert torch.equal(torch.cuda.get_rng_state(), generator_state)
    nn.functional.dropout(model(torch.arange(8, device="cuda")[None])).sum().backward()
    assert model.head.weight.grad.isfinite().all()
    assert build_graph_lm(zoo.build_native_gpt()).generate(PROMPTS, **SETTINGS) == expected
    assert replays


class HostPositionModel(nn.Module):
    """Takes the decode position from a Python integer, which a graph freezes."""

    def __init__(self):
        super().__init__()
        self.inner = zoo.build_native_gpt()

    def forward(self, ids):
        return self.inner(ids)

    def cache_adapter(self):
        adapter = self.inner.cache_adapter()
        forward = adapter.forward

        def forward_with_host_positions(tokens, positions, mask, cache):
            if cache is not None and len(tokens) == 1:
                positions = torch.arange(cache.length, cache.length + tokens.shape[1], device=tokens.device)[None]
            return forward(tokens, positions, mask, cache)

        adapter.forward = forward_with_host_positions
        return adapter


def test_the_parity_check_rejects_a_graph_that_freezes_host_state():
    expected = LanguageModel(zoo.build_native_gpt(), build_tiny_tokenizer()).generate(TEXT[:1], max_new_tokens=12)
    lm = build_graph_lm(HostPositionModel())
    assert lm.generate(TEXT[:1], max_new_tokens=12) == expected
    assert lm.way == "native"
    assert not isinstance(lm._selector.latest, CudaGraphBackend)
