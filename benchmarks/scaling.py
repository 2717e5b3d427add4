"""How time and memory grow with the items, the context and the vocabulary, through each interface.

    python -m benchmarks.scaling [--items 30 1000 10000]

The model is tiny, so that overhead is visible. Each case runs in a process of its own.
"""

import argparse
import contextlib
import io
import json
import multiprocessing
import random
import resource
import tempfile
from pathlib import Path

import torch
from lightning.pytorch import LightningModule, Trainer
from tokenizers import Tokenizer

from benchmarks.against_loops import train_story_tokenizer
from benchmarks.public_data import get_data_directory
from benchmarks.timing import measure_seconds
from evalcallbacks import BenchmarkCallback, MultipleChoice, PassAtK, Perplexity, evaluate
from evalcallbacks.cli.main import main
from evalcallbacks.tinylm.model import GPT
from evalcallbacks.tinylm.module import silence_lightning

WORDS = (get_data_directory() / "benchmarks" / "wikitext2_valid.txt").read_text().split()
TOKENS_PER_WORD = 5.2


class Module(LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return self.model(batch).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)


def make_task(kind, count, context, directory):
    generator = random.Random(count)

    def text(words):
        start = generator.randrange(len(WORDS) - words)
        return " ".join(WORDS[start : start + words])

    contexts = [text(int(context / TOKENS_PER_WORD)) for _ in range(count)]
    if kind == "perplexity":
        return Perplexity(contexts, name="task", max_tokens=10**9)
    choice = [
        {"context": text_context, "choices": [f"{text(2)} {n}" for n in range(4)], "answer": 0}
        for text_context in contexts
    ]
    items = choice if kind == "choice" else [{"prompt": text_context, "expect": ["the"]} for text_context in contexts]
    (directory / "task.jsonl").write_text("\n".join(map(json.dumps, items)))
    return (
        MultipleChoice(directory / "task.jsonl") if kind == "choice" else PassAtK(directory / "task.jsonl", samples=5)
    )


def pad_vocabulary(tokenizer, size):
    """Only ids that have a text are sampled."""
    spec = json.loads(tokenizer.to_str())
    spec["model"]["vocab"] |= {f"w{index}": index for index in range(tokenizer.get_vocab_size(), size)}
    return Tokenizer.from_str(json.dumps(spec))


def measure(tokenizer, kind, count, context, vocabulary):
    torch.manual_seed(0)
    tokenizer = pad_vocabulary(tokenizer, vocabulary)
    model, seconds = GPT(vocabulary, 32, 1, 1, 4096), {}
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with tempfile.TemporaryDirectory() as name, contextlib.redirect_stdout(io.StringIO()):
        directory = Path(name)
        task = make_task(kind, count, context, directory)
        seconds["evaluate"], _ = measure_seconds(lambda: evaluate(model, tokenizer, [task]))
        memory = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
        quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
        callbacks = [BenchmarkCallback(tokenizer, [task])]
        trainer = Trainer(max_steps=1, callbacks=callbacks, default_root_dir=directory, accelerator="cpu", **quiet)
        seconds["fit (2 evaluations)"], _ = measure_seconds(
            lambda: trainer.fit(Module(model), iter(torch.zeros(1, 1, 8).long()))
        )
        commands = [["report", name, "--out", f"{name}/report.html"], ["compare", f"{name}@0", f"{name}@1"]]
        for command in commands + [["check", f"{name}/task.jsonl"]] * (kind != "perplexity"):
            seconds[command[0]], _ = measure_seconds(lambda command=command: main(command))
    times = ", ".join(f"{interface} {duration:.2f} s" for interface, duration in seconds.items())
    print(
        f"{kind}, {count:,} items of {context:,} tokens, vocabulary {vocabulary:,}: {times}; +{memory:.0f} MB",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, nargs="+", default=[30, 1000, 10_000])
    parser.add_argument("--kinds", nargs="+", default=["choice", "pass@5", "perplexity"])
    options = parser.parse_args()
    silence_lightning()
    small = [(count, 20, 257) for count in options.items]
    cases = [*small, *((count, *sizes) for sizes in ((2000, 257), (20, 150_000)) for count in (10, 100))]
    tokenizer = train_story_tokenizer(257)
    for kind in options.kinds:
        for case in cases:
            process = multiprocessing.get_context("fork").Process(target=measure, args=(tokenizer, kind, *case))
            process.start()
            process.join()
