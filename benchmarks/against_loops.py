"""The engine against simple evaluation loops, on a custom 10M GPT and on tinylm at the reference size.

    python -m benchmarks.against_loops [--device cuda] [--items 200] [--prompts 50]

The loop that samples is timed on every fifth prompt and scaled, as each of its passes costs the same.
"""

import argparse

import torch
from tokenizers import ByteLevelBPETokenizer, Tokenizer

from benchmarks.public_data import get_data_directory
from benchmarks.timing import (
    build_choice_pairs,
    compute_max_difference,
    count_distinct_tokens,
    describe_hardware,
    estimate_matmul_seconds,
    estimate_sampling_seconds,
    time_alternately,
    without_one_dnn,
)
from evalcallbacks import HellaSwagTiny, LanguageModel, Probes
from evalcallbacks.tinylm.model import GPT
from tests.support.tiny_models import CustomGPT

SAMPLES, STEPS, VOCABULARY = 5, 20, 4096


def train_story_tokenizer(size=VOCABULARY):
    tokenizer = ByteLevelBPETokenizer()
    text = (get_data_directory() / "tinystories" / "train.txt").read_text()[:3_000_000].replace("<|endoftext|>", "")
    tokenizer.train_from_iterator(text.splitlines(), size, special_tokens=["<|endoftext|>"], show_progress=False)
    return Tokenizer.from_str(tokenizer.to_str())


@torch.no_grad()
def score_with_loop(model, tokenizer, pairs, device):
    scores = []
    for context, continuation in pairs:
        ids, start = (
            torch.tensor(tokenizer.encode(context + continuation).ids, device=device),
            len(tokenizer.encode(context)),
        )
        logprobs = model(ids[None, :-1])[0, start - 1 :].log_softmax(-1)
        scores.append(logprobs.gather(1, ids[start:, None]).sum().item())
    return scores


@torch.no_grad()
def generate_with_loop(model, tokenizer, prompt, temperature, device):
    ids = tokenizer.encode(prompt).ids
    for _ in range(STEPS):
        logits = model(torch.tensor([ids], device=device))[0, -1]
        ids.append(int(torch.multinomial((logits / temperature).softmax(0), 1) if temperature else logits.argmax()))
        if ids[-1] == 0:
            break
    return tokenizer.decode(ids)[len(prompt) :]


def compare(name, model, tokenizer, options):
    device, lm = options.device, LanguageModel(model.to(options.device).eval(), tokenizer)
    pairs = build_choice_pairs(HellaSwagTiny(limit=options.items).items)
    loop = lambda: score_with_loop(model, tokenizer, pairs, device)  # noqa: E731
    implementations = {"evalcallbacks": lambda: lm.score(pairs), "loop": loop}
    best, results = time_alternately(
        model, implementations | {"same": without_one_dnn(implementations["evalcallbacks"])}, options.rounds
    )
    limit = estimate_matmul_seconds(
        model, model.head, *count_distinct_tokens(lambda text: tokenizer.encode(text).ids, pairs)
    )
    print(
        f"{name}, {len(pairs) // 4} items, {lm.way}: {best['evalcallbacks']:.3f} s, "
        f"{best['loop'] / best['evalcallbacks']:.1f}x the loop "
        f"(same kernels {best['loop'] / best['same']:.1f}x, arithmetic limit {best['loop'] / limit:.1f}x); "
        f"largest gap {compute_max_difference(results['evalcallbacks'], results['loop']):.0e}"
    )
    prompts = [item["prompt"] for item in Probes(limit=options.prompts).items]
    implementations = {
        "evalcallbacks": lambda: lm.generate(prompts, samples=SAMPLES, max_new_tokens=STEPS, temperature=0.8),
        "loop": lambda: [
            generate_with_loop(model, tokenizer, p, 0.8, device) for p in prompts[::5] for _ in range(SAMPLES)
        ],
    }
    best, _ = time_alternately(
        model, implementations | {"same": without_one_dnn(implementations["evalcallbacks"])}, options.rounds
    )
    slow = best["loop"] * len(prompts) / len(prompts[::5])
    limit = estimate_sampling_seconds(model, model.head, [len(tokenizer.encode(p)) for p in prompts], SAMPLES, STEPS)
    same = lm.generate(prompts[::5]) == [[generate_with_loop(model, tokenizer, p, 0, device)] for p in prompts[::5]]
    print(
        f"{name}, {len(prompts)} prompts x {SAMPLES} x {STEPS}, {lm.way}: {best['evalcallbacks']:.3f} s, "
        f"{slow / best['evalcallbacks']:.1f}x the loop (same kernels {slow / best['same']:.1f}x, "
        f"arithmetic limit {slow / limit:.1f}x); same greedy text: {same}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    for option, default in (("items", 200), ("prompts", 50), ("rounds", 3)):
        parser.add_argument(f"--{option}", type=int, default=default)
    options = parser.parse_args()
    torch.manual_seed(0)
    print(describe_hardware(options.device))
    tokenizer = train_story_tokenizer()
    compare("custom GPT", CustomGPT(VOCABULARY, 320, 6, 5, 256), tokenizer, options)
    compare("tinylm", GPT(VOCABULARY, 320, 7, 5, 256), tokenizer, options)
