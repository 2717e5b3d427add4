"""The Lightning callbacks on a CUDA device."""

import pytest
import torch

from evalcallbacks import BenchmarkCallback, HellaSwagTiny, PassAtK, PlateauStopping, Probes
from tests.support.lightning_runs import (
    DeterministicModule,
    Module,
    ScriptedTask,
    build_callback,
    build_gpt,
    build_real_tasks,
    fit,
    get_curve_values,
    have_equal_weights,
)
from tests.support.tiny_models import build_tiny_tokenizer

pytestmark = pytest.mark.cuda

ON_GPU = {"accelerator": "cuda", "devices": 1}


class CudaRandomStateConsumer(ScriptedTask):
    def run(self, lm):
        torch.rand(8, device="cuda")
        return super().run(lm)


@pytest.fixture
def _deterministic(monkeypatch):
    """Select deterministic kernels, without which two identical runs differ."""
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("_deterministic")
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("backend", [None, "cuda_graph"])
def test_evaluation_preserves_the_weights_and_the_cuda_rng_state(tmp_path, precision, backend):
    def train_and_get_state(*callbacks):
        trainer = fit(tmp_path, *callbacks, module=Module(build_gpt(dropout=0.2)), precision=precision, **ON_GPU)
        return trainer.model.state_dict() | {"generator": torch.cuda.get_rng_state()}

    callback = build_callback(
        [*build_real_tasks(), Probes(limit=4), CudaRandomStateConsumer()], every_n_steps=2, way=backend
    )
    assert have_equal_weights(train_and_get_state(callback), train_and_get_state())
    losses = get_curve_values(callback, "quiz/bits_per_byte")
    assert losses[6] < losses[0]


def test_scores_equal_the_cpu_scores(tmp_path):
    def compute_losses(**options):
        fit(
            tmp_path,
            callback := build_callback(build_real_tasks(), every_n_steps=2),
            module=DeterministicModule(),
            **options,
        )
        return get_curve_values(callback, "quiz/bits_per_byte")

    assert compute_losses(**ON_GPU) == pytest.approx(compute_losses(), rel=1e-3)


class LargeModule(Module):
    def __init__(self):
        super().__init__(build_gpt(vocab=8_192, width=256, layers=4, heads=4, block_size=256), rate=1e-4)

    def train_dataloader(self):
        return iter(lambda: list(torch.randint(352, (2, 16, 256))), None)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_evaluation_does_not_increase_the_peak_memory(tmp_path, precision):
    def measure_peak_memory(*callbacks):
        initial_bytes = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        fit(tmp_path, *callbacks, module=LargeModule(), precision=precision, max_steps=4, **ON_GPU)
        return torch.cuda.max_memory_allocated() - initial_bytes

    measure_peak_memory()  # The libraries' workspaces are allocated once.
    baseline_bytes = measure_peak_memory()
    callback = BenchmarkCallback(build_tiny_tokenizer(), [HellaSwagTiny(), PassAtK()], every_n_steps=2)
    assert measure_peak_memory(callback) <= baseline_bytes
    assert all(value >= 0 for value in get_curve_values(callback, "pass_at_5/pass_rate").values())


def test_a_cooldown_works_with_a_fused_optimizer(tmp_path):
    class FusedOptimizerModule(DeterministicModule):
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=torch.tensor(1e-2, device="cuda"), fused=True)

    trainer = fit(tmp_path, build_callback(), PlateauStopping(), module=FusedOptimizerModule(), max_steps=72, **ON_GPU)
    assert trainer.global_step < 72
    assert trainer.optimizers[0].param_groups[0]["lr"].item() == pytest.approx(1e-2)
