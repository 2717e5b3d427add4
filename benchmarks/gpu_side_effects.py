"""Peak GPU memory and final weights of a short reference run, with and without `BenchmarkCallback`.

python -m benchmarks.gpu_side_effects
"""

import gc
import os

import torch

from benchmarks.against_loops import train_story_tokenizer
from benchmarks.run_share import CONFIG, build_batches, train
from evalcallbacks import BenchmarkCallback
from evalcallbacks.tinylm.module import silence_lightning

STEP_COUNT = 40


def measure_run(batches, callbacks):
    """Return the peak allocated and reserved bytes, and the final weights."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    weights = train(batches, callbacks).cpu().state_dict()
    return torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved(), weights


if __name__ == "__main__":
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)  # Otherwise two runs differ without any callback.
    silence_lightning()
    tokenizer = train_story_tokenizer(CONFIG["data"]["vocab_size"])
    batches = build_batches(tokenizer, STEP_COUNT)
    *baseline_peaks, expected = measure_run(batches, [])
    for way in (None, "cuda_graph"):
        *peaks, actual = measure_run(batches, [BenchmarkCallback(tokenizer, every_n_steps=5, way=way)])
        print(
            f"way={way}: bit-identical weights: {all(torch.equal(actual[name], expected[name]) for name in expected)}"
        )
        for name, peak, baseline in zip(("allocated", "reserved"), peaks, baseline_peaks, strict=True):
            print(
                f"  Peak {name} memory: {peak / 2**20:,.1f} MiB, and {baseline / 2**20:,.1f} MiB without the callback"
            )
