"""Runs a standard task on local files, through `LMEval` and through lm-eval itself."""

import copy
import functools
import random
from pathlib import Path
from typing import NamedTuple

import torch
from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks.manager import TaskFactory
from transformers import AutoModelForCausalLM, AutoTokenizer

from evalcallbacks import LMEval, evaluate
from evalcallbacks.tasks.lm_eval.loader import get_task_manager

BASE, CHAT = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"


class Case(NamedTuple):
    task: str
    file: str
    model: str = BASE
    shots: int | None = None
    examples: str | None = None


CASES = {
    "hellaswag": Case("hellaswag", "hellaswag_val_2000.jsonl"),
    "arc_easy": Case("arc_easy", "arc_easy_val.jsonl"),
    "piqa": Case("piqa", "piqa_val_500.jsonl"),
    "mmlu": Case("mmlu_anatomy", "mmlu_anatomy_test.jsonl", shots=5, examples="mmlu_anatomy_dev.jsonl"),
    "lambada": Case("lambada_openai", "lambada_test_500.jsonl"),
    "triviaqa": Case("triviaqa", "triviaqa_val_300.jsonl"),
    "chat": Case("arc_easy", "arc_easy_val.jsonl", model=CHAT),
}


@functools.cache
def load_model(name: str):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval(), AutoTokenizer.from_pretrained(name)


def build_local_overrides(case: Case, data: Path, items: int, directory: Path) -> dict:
    """Points the task at a seeded sample of its file, written to `directory`."""
    lines = (data / "benchmarks" / case.file).read_bytes().splitlines()
    (directory / case.file).write_bytes(b"\n".join(random.Random(0).sample(lines, min(items, len(lines)))))
    files = {"test": str(directory / case.file)}
    if case.examples:
        files["dev"] = str(data / "benchmarks" / case.examples)
    return {
        "dataset_path": "json",
        "dataset_name": None,
        "dataset_kwargs": {"data_files": files, "cache_dir": str(directory / "cache")},
        "training_split": None,
        "validation_split": None,
        "test_split": "test",
    }


def run_evalcallbacks(case: Case, overrides: dict):
    task = LMEval(case.task, shots=case.shots, chat=case.model == CHAT, overrides=overrides)
    return evaluate(*load_model(case.model), [task])[case.task]


def run_lm_eval(case: Case, overrides: dict, batch_size: int) -> tuple[dict[str, float], list[list]]:
    """lm-eval's metrics, and each item's log-probabilities or completions."""
    model, tokenizer = load_model(case.model)
    manager = get_task_manager(None, defaults=True)
    index = manager.task_index
    output = simple_evaluate(
        HFLM(model, tokenizer=tokenizer, batch_size=batch_size),
        tasks=[TaskFactory().build(index[case.task], overrides=copy.deepcopy(overrides), registry=index)],
        task_manager=manager,
        num_fewshot=case.shots,
        apply_chat_template=case.model == CHAT,
        bootstrap_iters=0,
    )
    reported = output["results"][case.task]
    metrics = {key.split(",")[0]: value for key, value in reported.items() if "," in key and "stderr" not in key}
    samples = sorted(output["samples"][case.task], key=lambda sample: sample["doc_id"])
    return metrics, [
        [response if isinstance(response, str) else response[0] for (response,) in sample["resps"]]
        for sample in samples
    ]
