"""Scoring and sampling on a GPU against lm-eval, a pre-tokenized batched loop and transformers' `generate`.

    python -m benchmarks.gpu_peers [--items 2000] [--models NAME ...]

The models have the published shapes and tokenizers, and random bf16 weights. Without a network, `HUB_FILES` names a
directory with each model's config and tokenizer files. Each peer runs at its best batch size. "Later" is an evaluation
of a run that plans 25, with its parity check; `evaluate` also tokenizes and plans.
"""

import argparse
import logging
import os
from functools import partial
from pathlib import Path

import torch
from lm_eval.models.huggingface import HFLM
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.against_lm_eval import load_hellaswag, score_with_lm_eval
from benchmarks.against_transformers import STEPS, generate_with_transformers
from benchmarks.timing import (
    build_choice_pairs,
    compute_max_difference,
    describe_hardware,
    measure_seconds,
    time_alternately,
)
from evalcallbacks import LanguageModel, MultipleChoice, Probes, evaluate

MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"]
BATCH_SIZES = (128, 512)
PLANNED_EVALUATIONS = 25


def load_random_model(name, device):
    source = Path(os.environ["HUB_FILES"]) / name if "HUB_FILES" in os.environ else name
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(source), dtype=torch.bfloat16).eval()
    tokenizer = AutoTokenizer.from_pretrained(source, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    return model, tokenizer


def build_loop_batches(tokenizer, pairs, batch_size, device):
    """Return batches sorted by length and already on the device: inputs, scored indices, targets and pair indices."""
    encoded = tokenizer([context + continuation for context, continuation in pairs]).input_ids
    starts = list(map(len, tokenizer([context for context, _ in pairs]).input_ids))
    order = sorted(range(len(pairs)), key=lambda index: -len(encoded[index]))
    batches = []
    for offset in range(0, len(order), batch_size):
        members = order[offset : offset + batch_size]
        ids = pad_sequence([torch.tensor(encoded[index]) for index in members], batch_first=True)
        scored = [
            (row * (ids.shape[1] - 1) + position - 1, encoded[index][position], index)
            for row, index in enumerate(members)
            for position in range(starts[index], len(encoded[index]))
        ]
        batches.append((ids[:, :-1].to(device), *torch.tensor(scored, device=device).T))
    return batches


@torch.no_grad()
def score_with_loop(model, batches, pair_count):
    totals = torch.zeros(pair_count, device=model.device)
    for inputs, scored, targets, owners in batches:
        logits = model(inputs, use_cache=False).logits.flatten(0, 1)[scored]
        totals.index_add_(0, owners, -F.cross_entropy(logits.float(), targets, reduction="none"))
    return totals.tolist()


def compare_scoring(model, tokenizer, item_count):
    items = load_hellaswag(item_count)
    pairs = build_choice_pairs(items)
    spaced = [item | {"choices": [f" {choice}" for choice in item["choices"]]} for item in items]
    lm, unfused = LanguageModel(model, tokenizer), LanguageModel(model, tokenizer)
    lm.planned_evaluation_count, unfused.planned_evaluation_count = PLANNED_EVALUATIONS, 1
    first_seconds = [
        measure_seconds(partial(language_model.score, pairs))[0] for language_model in (unfused, lm, unfused, lm)
    ][1]
    implementations = {
        "later": partial(lm.score, pairs),
        "unfused": partial(unfused.score, pairs),
        "evaluate": lambda: evaluate(model, tokenizer, [MultipleChoice(spaced)]),
    }
    peer = HFLM(model, tokenizer=tokenizer)
    for size in BATCH_SIZES:
        batches = build_loop_batches(tokenizer, pairs, size, model.device)
        implementations["loop", size] = partial(score_with_loop, model, batches, len(pairs))
        implementations["lm-eval", size] = partial(score_with_lm_eval, peer, pairs, size)
    best, scores = time_alternately(model, implementations, 2)
    lm_eval_seconds, loop_seconds = (min(best[name, size] for size in BATCH_SIZES) for name in ("lm-eval", "loop"))
    print(
        f"  {len(items):,} HellaSwag items, {lm.way}: later {best['later']:.2f} s, "
        f"{lm_eval_seconds / best['later']:.1f}x lm-eval ({lm_eval_seconds:.2f} s), "
        f"{loop_seconds / best['later']:.2f}x the loop ({loop_seconds:.2f} s); first {first_seconds:.2f} s, "
        f"unfused {best['unfused']:.2f} s, evaluate {best['evaluate']:.2f} s; "
        f"largest gap to the loop {compute_max_difference(scores['later'], scores['loop', BATCH_SIZES[0]]):.2f} nats, "
        f"between the loop's batch sizes {compute_max_difference(*(scores['loop', size] for size in BATCH_SIZES)):.2f}"
    )


def compare_sampling(model, tokenizer, prompt_count, samples):
    prompts = [item["prompt"] for item in Probes(limit=prompt_count).items]
    settings = {"do_sample": True, "temperature": 0.8, "top_k": 0, "num_return_sequences": samples}
    implementations = {
        "generate": partial(generate_with_transformers, model, tokenizer, prompts, len(prompts), **settings)
    }
    for way in (None, "cuda_graph"):
        lm = LanguageModel(model, tokenizer, way=way)
        implementations[way] = partial(lm.generate, prompts, samples=samples, max_new_tokens=STEPS, temperature=0.8)
    best, _ = time_alternately(model, implementations, 4)
    print(
        f"  pass@5, {len(prompts)} prompts x {samples} x {STEPS}: {best['generate'] / best[None]:.2f}x generate "
        f"({best['generate']:.3f} s), with CUDA graphs {best['generate'] / best['cuda_graph']:.2f}x"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--items", type=int, default=2000)
    parser.add_argument("--models", nargs="+", default=MODELS)
    options = parser.parse_args()
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    torch.manual_seed(0)
    print(describe_hardware(options.device))
    for name in options.models:
        print(name)
        model, tokenizer = load_random_model(name, options.device)
        compare_sampling(model, tokenizer, min(50, options.items), 5)
        compare_sampling(model, tokenizer, min(180, options.items), 10)
        compare_scoring(model, tokenizer, options.items)
