"""Times several implementations alternately on one model, whose weights change between calls as they do in training."""

import math
import platform
import time
from functools import cache
from unittest.mock import patch

import torch

from evalcallbacks.engine.model.kernels import select_linear_kernel


def describe_hardware(device):
    name = (
        torch.cuda.get_device_name() if device == "cuda" else f"{platform.machine()}, {torch.get_num_threads()} threads"
    )
    return f"{name}, torch {torch.__version__}, {measure_matmul_flops(device) / 1e9:,.0f} GFLOP/s in fp32"


def measure_seconds(work):
    synchronize = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    synchronize()
    start_time = time.perf_counter()
    result = work()
    synchronize()
    return time.perf_counter() - start_time, result


def time_alternately(model, implementations, rounds):
    """Each implementation's best time, and its results on the last weights."""
    best, results = dict.fromkeys(implementations, math.inf), {}
    for _ in range(rounds):
        perturb_weights(model)
        for name, work in implementations.items():
            seconds, results[name] = measure_seconds(work)
            best[name] = min(best[name], seconds)
    return best, results


def without_one_dnn(work):
    """The same work on the matrix kernels that the peer uses, as on a processor where we have no faster ones."""

    def run_without_one_dnn():
        with patch("evalcallbacks.engine.model.kernels.MIN_HIDDEN_SIZE", math.inf):
            return work()

    return run_without_one_dnn


def perturb_weights(model):
    with torch.no_grad():
        for weight in model.parameters():
            weight.mul_(1.0001)


@cache
def measure_matmul_flops(device):
    rows, weight = torch.ones(4096, 1024, device=device), torch.ones(1024, 1024, device=device)
    with torch.no_grad(), select_linear_kernel(rows.device, 1024):
        seconds = min(measure_seconds(lambda: torch.nn.functional.linear(rows, weight))[0] for _ in range(10))
    return 2 * 4096 * 1024 * 1024 / seconds


def estimate_matmul_seconds(model, head, tokens, scored):
    """The matrix products for `tokens` through the layers and `scored` of them through the head, at full speed."""
    tables = {id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    body = sum(w.numel() for w in model.parameters() if w.ndim == 2 and id(w) not in tables and w is not head.weight)
    return 2 * (body * tokens + head.weight.numel() * scored) / measure_matmul_flops(head.weight.device.type)


def estimate_sampling_seconds(model, head, prompt_lengths, samples, steps):
    """The same for sampling. The last token of a sample is sampled, but is never an input."""
    drawn = len(prompt_lengths) * samples * (steps - 1)
    return estimate_matmul_seconds(model, head, drawn + sum(prompt_lengths), drawn)


def count_distinct_tokens(encode, pairs):
    """How many distinct prefixes the pairs have, and after how many of those a token is scored."""
    nodes, scored = {}, set()
    for context, continuation in pairs:
        node, start = None, len(encode(context))
        for position, token in enumerate(encode(context + continuation)[:-1], 1):
            node = nodes.setdefault((node, token), len(nodes))
            if position >= start:
                scored.add(node)
    return len(nodes), len(scored)


def compute_max_difference(first, second):
    return max(abs(a - b) for a, b in zip(first, second, strict=True))


def build_choice_pairs(items):
    return [(item["context"], " " + choice) for item in items for choice in item["choices"]]
