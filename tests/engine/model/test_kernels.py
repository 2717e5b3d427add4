import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.profiler import profile

from evalcallbacks.engine.model import kernels
from evalcallbacks.engine.model.kernels import OneDnnLinearMode
from tests.support import model_zoo as zoo
from tests.support.oracle import assert_matches_reference

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")


@pytest.fixture(autouse=True, scope="module")
def _use_onednn_for_all_sizes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "MIN_MULTIPLICATIONS", 1)
        patch.setattr(kernels, "MIN_HIDDEN_SIZE", 1)
        patch.setattr(kernels, "_is_mkl_slow", lambda: True)
        yield


LAYOUTS = [
    lambda *shape: torch.randn(shape),
    lambda *shape: torch.randn(shape[::-1]).permute(*reversed(range(len(shape)))),
    lambda *shape: torch.randn(*shape[:-1], 2 * shape[-1])[..., ::2],
    lambda *shape: torch.randn(shape[0] + 3, *shape[1:])[3:],
    lambda *shape: torch.randn(1, *shape[1:]).expand(shape),
]


@given(st.tuples(*[st.integers(1, 9)] * 3), st.tuples(*[st.sampled_from(LAYOUTS)] * 3), st.booleans())
def test_onednn_matches_torch_in_any_memory_layout(sizes, layouts, biased):
    torch.manual_seed(0)
    length, inputs, outputs = sizes
    rows = layouts[0](2, length, inputs)
    weight = layouts[1](outputs, inputs)
    bias = layouts[2](outputs)

    def compute_products():
        return F.linear(rows, weight, bias if biased else None), torch.addmm(bias, rows[0], weight.t())

    with torch.no_grad(), OneDnnLinearMode():
        actual = compute_products()
    torch.testing.assert_close(actual, compute_products())


def test_onednn_is_not_used_under_autocast_or_with_gradients():
    layer = torch.nn.Linear(4, 4)
    rows = torch.ones(2, 4)
    with OneDnnLinearMode():
        layer(rows).sum().backward()
        with torch.no_grad(), torch.autocast("cpu"):
            assert layer(rows).dtype == torch.bfloat16
    assert torch.equal(layer.weight.grad, torch.full((4, 4), 2.0))


@pytest.mark.parametrize("way", ["native", "hooked", "plain"])
def test_each_backend_matches_the_reference_with_onednn(way):
    with profile() as recorded:
        assert_matches_reference(zoo.build_native_gpt(), way, way=way)
    assert any(event.name() == "mkldnn::_linear_pointwise" for event in recorded.profiler.kineto_results.events())
