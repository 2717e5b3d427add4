"""Public models of increasing quality, which tests and benchmarks score on the built-in items."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

MODELS = ["untrained", "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"]


def load_model(name: str):
    """`untrained` is a narrow GPT-2 with random weights. Its vocabulary has whole words, so it could guess one."""
    if name != "untrained":
        return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), AutoTokenizer.from_pretrained(name)
    config = AutoConfig.from_pretrained(MODELS[1], n_embd=64, n_head=2, n_layer=2)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return AutoModelForCausalLM.from_config(config), AutoTokenizer.from_pretrained(MODELS[1])
