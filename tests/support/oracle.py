"""Reference scores and completions, with one forward pass per sequence or per token."""

import numpy as np
import pytest
import torch

from evalcallbacks import LanguageModel
from evalcallbacks.engine.backends.plain import UnbatchedBackend
from tests.support.tiny_models import TEXT, build_tiny_tokenizer

CONTEXTS = ["The cat was hungry, so", "Tom and his dog went to the park. They", "It", TEXT[0] + " She"]
PAIRS = [(context, choice) for context in CONTEXTS for choice in (" went home.", " went", " played with a ball.", "!")]
PROMPTS = ["Once upon a time", "It", TEXT[1], "Tom and his dog"]


def compute_reference_logits(model, ids, forward=None):
    with torch.no_grad():
        tokens = torch.tensor([ids + [0] * (len(ids) < 2)], device=next(model.parameters()).device)
        output = forward(tokens) if forward else model(tokens)
    return getattr(output, "logits", output)[0, : len(ids)].double().cpu()


def compute_reference_scores(model, pairs, forward=None, tokenizer=None):
    tokenizer = tokenizer or build_tiny_tokenizer()
    scores = []
    for context, continuation in pairs:
        ids = tokenizer.encode(context + continuation).ids
        start = len(tokenizer.encode(context).ids)
        logprobs = compute_reference_logits(model, ids[:-1], forward).log_softmax(-1)
        scores.append(sum(logprobs[index - 1, ids[index]].item() for index in range(start, len(ids))))
    return scores


def generate_reference_completion(
    model, prompt, steps, forward=None, choose=lambda logits, position: int(logits.argmax())
):
    tokenizer = build_tiny_tokenizer()
    ids = tokenizer.encode(prompt).ids
    for position in range(steps):
        token = choose(compute_reference_logits(model, ids, forward)[-1, : tokenizer.get_vocab_size()], position)
        if token == 0:
            break
        ids.append(token)
    return tokenizer.decode(ids)[len(prompt) :]


def assert_matches_reference(model, backend_name, /, forward=None, unbatched=False, **options):
    """Assert that scores and greedy completions equal the model's own, and come from the expected backend."""
    lm = LanguageModel(model.eval(), build_tiny_tokenizer(), **options)
    assert lm.score(PAIRS) == pytest.approx(compute_reference_scores(model, PAIRS, forward), abs=5e-4)
    assert lm.way == backend_name
    assert isinstance(lm._selector.latest, UnbatchedBackend) == unbatched
    expected = [[generate_reference_completion(model, prompt, 5, forward)] for prompt in PROMPTS]
    assert lm.generate(PROMPTS, max_new_tokens=5) == expected
    assert lm.way == backend_name
    return lm


def perturb_weights(model, scale=0.15, seed=0):
    """Add noise to every weight, so that the logits are far from uniform and no weight is zero."""
    noise = np.random.default_rng(seed)
    for weight in model.parameters():
        weight.data += torch.from_numpy(noise.normal(0, scale, weight.shape)).to(weight)
    return model.eval()
