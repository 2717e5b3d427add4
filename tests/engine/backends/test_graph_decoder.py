"""The control flow around CUDA graphs, on a CPU. A substitute runs the captured step eagerly at each replay."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from evalcallbacks import LanguageModel
from evalcallbacks.engine.backends import cuda_graph, registry
from tests.support import model_zoo
from tests.support.tiny_models import TEXT, build_tiny_tokenizer

SETTINGS = {"temperature": 1.0, "max_new_tokens": 60, "stop": ["e", "a"]}


@pytest.fixture
def graphs(monkeypatch):
    state = SimpleNamespace(live=set(), row_counts=[], capture_error=None, synchronizations=[])

    class EagerGraph:
        def __init__(self, tokens):
            state.live.add(self)

        def capture(self, step, stream):
            self.step = step
            return state.capture_error

        def replay(self, tokens):
            state.row_counts.append(len(tokens))
            return self.step(tokens)

        def release(self):
            state.live.remove(self)

    monkeypatch.setattr(cuda_graph, "_StepGraph", EagerGraph)
    monkeypatch.setattr(cuda_graph, "record_synchronizations", lambda: nullcontext(state.synchronizations))
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: None)
    monkeypatch.setattr(registry, "add_graph_variant", lambda backend: [cuda_graph.CudaGraphBackend(backend), backend])
    return state


def generate(model, way):
    return LanguageModel(model, build_tiny_tokenizer(), way=way).generate(TEXT * 8, **SETTINGS)


@pytest.mark.parametrize("build_model", [model_zoo.build_native_gpt, model_zoo.build_custom_gpt])
def test_graph_decoding_gives_the_eager_samples_drops_rows_and_releases_every_graph(graphs, build_model):
    assert generate(build_model(), "cuda_graph") == generate(build_model(), None)
    row_counts = graphs.row_counts[graphs.row_counts.index(len(TEXT) * 8) :]
    assert min(row_counts) <= len(TEXT) * 8 // 2
    assert not graphs.live


@pytest.mark.parametrize(("name", "value"), [("capture_error", "RuntimeError()"), ("synchronizations", ["item()"])])
def test_a_step_that_cannot_be_captured_is_decoded_eagerly(graphs, name, value):
    setattr(graphs, name, value)
    assert generate(model_zoo.build_native_gpt(), "cuda_graph") == generate(model_zoo.build_native_gpt(), None)
    assert not graphs.row_counts
    assert not graphs.live


def test_graphs_are_not_used_by_default(graphs):
    generate(model_zoo.build_native_gpt(), None)
    assert not graphs.row_counts
