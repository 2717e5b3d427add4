"""Scoring against lm-eval at its best batch size, on the same model and the same requests.

    python -m benchmarks.against_lm_eval [--items 100] [--models NAME ...] [--work NAME ...]

lm-eval's batch size is chosen on a third of the requests. Ours is timed twice: through `evaluate`, which has no
cached plan, and as a later evaluation of a run, which has its plan. Both include the parity check.
"""

import argparse
import json
import logging
from functools import partial
from statistics import geometric_mean

import numpy as np
import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.public_data import get_data_directory
from benchmarks.timing import (
    build_choice_pairs,
    compute_max_difference,
    count_distinct_tokens,
    describe_hardware,
    estimate_matmul_seconds,
    measure_seconds,
    time_alternately,
    without_one_dnn,
)
from evalcallbacks import HellaSwagTiny, LanguageModel, MultipleChoice, evaluate

MODELS = ["distilbert/distilgpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M"]
BATCH_SIZES = (4, 16, 64)


def read_rows(name):
    return [json.loads(line) for line in (get_data_directory() / "benchmarks" / name).read_text().splitlines()]


def load_hellaswag(count):
    return [
        {
            "context": f"{row['activity_label']}: {row['ctx']}".strip(),
            "choices": row["endings"],
            "answer": int(row["label"]),
        }
        for row in read_rows("hellaswag_val_2000.jsonl")[:count]
    ]


def load_mmlu(count):
    """Its contexts are long, so it takes a third as many items."""
    shots = "".join(
        f"Question: {row['question']}\nAnswer: {row['choices'][row['answer']]}\n\n"
        for row in read_rows("mmlu_anatomy_dev.jsonl")
    )
    return [
        {"context": f"{shots}Question: {row['question']}\nAnswer:", "choices": row["choices"], "answer": row["answer"]}
        for row in read_rows("mmlu_anatomy_test.jsonl")[: count // 3]
    ]


WORK = {
    "hellaswag": load_hellaswag,
    "hellaswag_tiny": lambda count: HellaSwagTiny(limit=count).items,
    "mmlu_5_shot": load_mmlu,
}


def compute_accuracies(items, scores):
    """`acc` and `acc_norm`, as lm-eval defines them."""
    sums, answers = np.reshape(scores, (len(items), -1)), [item["answer"] for item in items]
    characters = [[len(choice) for choice in item["choices"]] for item in items]
    return [round(float((table.argmax(1) == answers).mean()), 4) for table in (sums, sums / characters)]


def score_with_lm_eval(peer, pairs, batch_size):
    peer.batch_size_per_gpu = batch_size
    requests = [Instance("loglikelihood", {}, pair, index) for index, pair in enumerate(pairs)]
    return [score for score, _ in peer.loglikelihood(requests, disable_tqdm=True)]


def compare(model, tokenizer, items, rounds):
    pairs = build_choice_pairs(items)
    by_lm_eval = partial(score_with_lm_eval, HFLM(model, tokenizer=tokenizer))

    def score_with_evaluate():
        # lm-eval puts a space before every choice, and we would put none before a comma.
        spaced = [item | {"choices": [f" {choice}" for choice in item["choices"]]} for item in items]
        (result,) = evaluate(model, tokenizer, [MultipleChoice(spaced)]).values()
        return [score for row in result.items for score in row["logprobs"]]

    by_lm_eval(pairs[:4], 4)
    size = min(
        BATCH_SIZES, key=lambda size: measure_seconds(lambda: by_lm_eval(build_choice_pairs(items[::3]), size))[0]
    )
    lm = LanguageModel(model, tokenizer)
    lm.score(pairs[:2])  # The full parity check runs at evaluations 1 and 2.
    lm.score(pairs)
    implementations = {
        "lm-eval": lambda: by_lm_eval(pairs, size),
        "evaluate": score_with_evaluate,
        "later": lambda: lm.score(pairs),
        "same kernels": without_one_dnn(lambda: lm.score(pairs)),
    }
    best, scores = time_alternately(model, implementations, rounds)
    limit = estimate_matmul_seconds(
        model, model.get_output_embeddings(), *count_distinct_tokens(tokenizer.encode, pairs)
    )
    print(
        f"{len(items)} items; lm-eval {best['lm-eval']:.1f} s at batch size {size}; "
        f"later {best['lm-eval'] / best['later']:.2f}x, evaluate {best['lm-eval'] / best['evaluate']:.2f}x, "
        f"same kernels {best['lm-eval'] / best['same kernels']:.2f}x, "
        f"arithmetic limit {best['lm-eval'] / limit:.1f}x; {lm.way}; "
        f"largest gap {compute_max_difference(scores['lm-eval'], scores['evaluate']):.0e}; "
        f"acc and acc_norm {compute_accuracies(items, scores['evaluate'])} "
        f"against {compute_accuracies(items, scores['lm-eval'])}",
        flush=True,
    )
    return best["lm-eval"] / best["later"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--work", nargs="+", default=list(WORK), choices=WORK)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    print(describe_hardware("cpu"))
    ratios = {work: [] for work in options.work}
    for name in options.models:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
        for work in options.work:
            print(f"{name}, {work}: ", end="")
            ratios[work].append(
                compare(model, AutoTokenizer.from_pretrained(name), WORK[work](options.items), options.rounds)
            )
    print(
        "Geometric means:",
        ", ".join(f"{work} {geometric_mean(work_ratios):.2f}x" for work, work_ratios in ratios.items()),
    )
