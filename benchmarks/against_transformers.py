"""Sampling against transformers' `generate`, and perplexity against a batched plain loop.

    python -m benchmarks.against_transformers [--device cuda] [--model NAME]

Memory is the most that torch holds at once beyond the weights.
"""

import argparse

import torch
from torch.profiler import ProfilerActivity, profile
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.public_data import get_data_directory
from benchmarks.timing import (
    compute_max_difference,
    describe_hardware,
    estimate_matmul_seconds,
    estimate_sampling_seconds,
    time_alternately,
    without_one_dnn,
)
from evalcallbacks import LanguageModel, Probes

SAMPLES, STEPS, WINDOW, WINDOWS = 5, 20, 512, 16


def generate_with_transformers(model, tokenizer, prompts, batch_size, **settings):
    texts = []
    for start in range(0, len(prompts), batch_size):
        inputs = tokenizer(prompts[start : start + batch_size], return_tensors="pt", padding=True).to(model.device)
        generated = model.generate(**inputs, max_new_tokens=STEPS, pad_token_id=tokenizer.eos_token_id, **settings)
        texts += tokenizer.batch_decode(generated[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    return texts


def compare_sampling(model, tokenizer, options):
    prompts, lm = [item["prompt"] for item in Probes(limit=options.prompts).items], LanguageModel(model, tokenizer)
    settings = {"do_sample": True, "temperature": 0.8, "top_k": 0, "num_return_sequences": SAMPLES}
    implementations = {
        size: lambda size=size: generate_with_transformers(model, tokenizer, prompts, size, **settings)
        for size in (len(prompts) // 2, len(prompts))
    }
    implementations["evalcallbacks"] = lambda: lm.generate(
        prompts, samples=SAMPLES, max_new_tokens=STEPS, temperature=0.8
    )
    best, _ = time_alternately(
        model, implementations | {"same": without_one_dnn(implementations["evalcallbacks"])}, options.rounds
    )
    same_kernel_seconds = best.pop("same")
    seconds = best.pop("evalcallbacks")
    peer = min(best.values())
    lengths = [len(tokenizer.encode(prompt)) for prompt in prompts]
    limit = estimate_sampling_seconds(model, model.get_output_embeddings(), lengths, SAMPLES, STEPS)
    same = [text for (text,) in lm.generate(prompts[:8])] == generate_with_transformers(
        model, tokenizer, prompts[:8], 8, do_sample=False
    )
    print(
        f"{len(prompts)} prompts x {SAMPLES} x {STEPS}: {seconds:.2f} s, {peer / seconds:.2f}x generate "
        f"(same kernels {peer / same_kernel_seconds:.2f}x, arithmetic limit {peer / limit:.1f}x); "
        f"same greedy text: {same}"
    )


@torch.no_grad()
def score_with_loop(model, windows, batch_size):
    scores = []
    for ids in windows.to(model.device).split(batch_size):
        logits = model(ids[:, :-1], use_cache=False).logits
        losses = torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten(), reduction="none")
        scores += (-losses.view(len(ids), -1).double().sum(1)).tolist()
    return scores


def measure_peak_bytes(work, device):
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        work()
    changes = sorted(
        (e.start_ns(), e.nbytes()) for e in recorded.profiler.kineto_results.events() if e.name() == "[memory]"
    )
    return int(torch.tensor([change for _, change in changes]).cumsum(0).max())


def compare_perplexity(model, tokenizer, options):
    lm = LanguageModel(model, tokenizer, max_length=WINDOW)
    text = (get_data_directory() / "benchmarks" / "wikitext2_valid.txt").read_text()[: 8 * WINDOW * options.windows]
    spans = lm.split_into_windows([text])[0][: options.windows]
    windows = torch.tensor([span.tokens.tolist() for span in spans])
    implementations = {size: lambda size=size: score_with_loop(model, windows, size) for size in (2, 8)}
    implementations["evalcallbacks"] = lambda: [score.logprob for score in lm.score_spans(spans)]
    best, scores = time_alternately(
        model, implementations | {"same": without_one_dnn(implementations["evalcallbacks"])}, options.rounds
    )
    size = min((2, 8), key=best.get)
    peak_bytes, peer = (measure_peak_bytes(implementations[name], options.device) for name in ("evalcallbacks", size))
    limit = estimate_matmul_seconds(model, model.get_output_embeddings(), len(spans) * WINDOW, len(spans) * WINDOW)
    print(
        f"Perplexity, {len(spans)} x {WINDOW} tokens: {best['evalcallbacks']:.2f} s, "
        f"{best[size] / best['evalcallbacks']:.2f}x the loop "
        f"at batch size {size} (same kernels {best[size] / best['same']:.2f}x, "
        f"arithmetic limit {best[size] / limit:.1f}x); {peak_bytes / 2**20:.0f} MB against "
        f"{peer / 2**20:.0f} MB; largest gap {compute_max_difference(scores['evalcallbacks'], scores[size]):.0e}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    for option, default in (("prompts", 50), ("windows", WINDOWS), ("rounds", 2)):
        parser.add_argument(f"--{option}", type=int, default=default)
    options = parser.parse_args()
    print(describe_hardware(options.device))
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(options.device).eval()
    tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    compare_sampling(model, tokenizer, options)
    compare_perplexity(model, tokenizer, options)
