"""Programs that use the released API only, and run in the working directory.

Version 0.1 ran them to write `v0_1/`, and the tests run them again to resume. An edit that changes a task or the model
invalidates those files.
"""

import itertools
import json
import math
from pathlib import Path

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.nn import functional as F

from evalcallbacks import (
    BenchmarkCallback,
    BestCheckpoint,
    CodeCheck,
    ForgettingStopping,
    HellaSwagTiny,
    Judge,
    LMEval,
    Metric,
    MultipleChoice,
    PassAtK,
    Perplexity,
    PlateauStopping,
    Probes,
    Task,
    Tracker,
)
from tests.support.tiny_models import TEXT, CustomGPT, build_seeded, build_tiny_tokenizer

SEQUENCE_LENGTH = 64
PLATEAU_MAX_STEPS = 96
CHOICE_ITEMS = [
    {"context": "The cat was", "choices": ["hungry.", "red."], "answer": 0, "id": "cat", "group": "pets"},
    {"context": "It began to", "choices": ["milk.", "rain."], "answer": 1, "id": "rain", "group": "weather"},
]
PROBE_ITEMS = [
    {"prompt": "Once upon a", "expect": ["time"], "reference": "time"},
    {"prompt": "They went", "expect_keywords": ["home"]},
    {"prompt": "She opened her", "expect_exact": "umbrella"},
    {"prompt": "He said", "expect_regex": "[a-z]"},
]
CODE_ITEMS = [{"prompt": "value = 1  #", "test": "assert value == 1"}, {"prompt": "value =", "test": "assert value"}]
JUDGE_PROMPTS = ["Once upon a time", "The cat was"]


class LanguageModule(LightningModule):
    """Every batch is the same, so a resumed run repeats the uninterrupted one."""

    def __init__(self, learning_rate=0.1):
        super().__init__()
        self.save_hyperparameters()
        self.gpt = create_model()
        self.token_ids = torch.tensor(build_tiny_tokenizer().encode(" ".join(TEXT * 2)).ids)

    def train_dataloader(self):
        window = self.token_ids[None, : SEQUENCE_LENGTH + 1]
        return itertools.repeat((window[:, :-1], window[:, 1:]))

    def training_step(self, batch, batch_idx):
        self.log("flat_loss", 2.0 + 0.01 / (1 + self.global_step))
        return F.cross_entropy(self.gpt(batch[0])[0], batch[1][0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.hparams.learning_rate)


class ScriptedTask(Task):
    """A custom task in which the fraction `get_score(step)` of the items passes."""

    metrics = (Metric("accuracy", bounds=(0, 1)),)

    def __init__(self, get_score, item_count):
        self.name = "scripted"
        self.get_score = get_score
        self.item_count = item_count

    def run(self, lm):
        return self.get_score(lm.step)

    def grade(self, outputs):
        return [{"accuracy": float(index + 0.5 < outputs * self.item_count)} for index in range(self.item_count)]


class LengthGrader:
    """Grades by length, and records its questions."""

    def __init__(self):
        self.questions = []

    def __call__(self, question):
        self.questions.append(question)
        lengths = [len(completion) for completion in question.completions]
        if len(lengths) == 2:
            return "first" if lengths[0] > lengths[1] else "second"
        return dict.fromkeys(question.rubric, 1 + lengths[0] % 5) | {"reason": "By length."}


def check_has_vowel(item, completion):
    return any(vowel in completion for vowel in "aeiou")


def create_model():
    return build_seeded(CustomGPT, width=4, layers=1, heads=1, block_size=SEQUENCE_LENGTH)


def create_judge(name="judge", grader=None, **options):
    grader = grader or LengthGrader()
    return Judge(JUDGE_PROMPTS, name=name, grader=grader, model="length", prices=(1, 5), max_new_tokens=3, **options)


def create_tasks():
    """One task of each class except `LMEval`, with the options that enter a fingerprint."""
    return [
        MultipleChoice(CHOICE_ITEMS, name="few_shot", template="Q: {context}", system="Quiz.", shots=1),
        HellaSwagTiny(limit=4),
        Probes(limit=4, max_new_tokens=3),
        Probes(PROBE_ITEMS, name="expectations", max_new_tokens=3, stop="."),
        Probes(PROBE_ITEMS, name="custom_check", max_new_tokens=3, check=check_has_vowel),
        PassAtK(PROBE_ITEMS, k=2, samples=3, max_new_tokens=3),
        PassAtK(CODE_ITEMS, name="code", k=1, samples=2, max_new_tokens=2, stop=CodeCheck.STOP, check=CodeCheck()),
        Perplexity(TEXT[:2]),
        create_judge(),
        create_judge("pairwise", rubric="Long.", against=0),
        ScriptedTask(lambda step: step / 8, item_count=4),
    ]


def create_lm_eval_task():
    rows = [{"text": item["context"], "words": item["choices"], "label": item["answer"]} for item in CHOICE_ITEMS]
    Path("quiz.jsonl").write_text("\n".join(map(json.dumps, rows)))
    config = {
        "task": "quiz",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "quiz.jsonl"}, "cache_dir": "datasets"},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "words",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    return LMEval(config)


def fit_module(callbacks, max_steps, checkpoint_path=None):
    trainer = Trainer(
        callbacks=callbacks,
        max_steps=max_steps,
        accelerator="cpu",
        logger=False,
        enable_checkpointing=any("Checkpoint" in type(callback).__name__ for callback in callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(LanguageModule(), ckpt_path=checkpoint_path, weights_only=True)
    return trainer


def create_benchmark(tasks, every_n_steps=4, **options):
    return BenchmarkCallback(build_tiny_tokenizer(), tasks, every_n_steps=every_n_steps, **options)


def create_all_callbacks():
    return [
        create_benchmark(create_tasks()),
        BestCheckpoint("scripted/accuracy"),
        PlateauStopping(),
        ForgettingStopping(),
    ]


def create_plateau_callbacks():
    task = ScriptedTask(lambda step: 0.8 - 0.7 * math.exp(-step / 3), item_count=200)
    return [create_benchmark([task], every_n_steps=2), PlateauStopping(["scripted/accuracy", "flat_loss"])]


def create_forgetting_callbacks():
    task = ScriptedTask(lambda step: 0.9 if step < 2 else 0.1, item_count=40)
    return [create_benchmark([task], every_n_steps=2), ForgettingStopping()]


def run_tracker(tasks, last_step, state=None):
    """The weights are constant, so every evaluation must give the scores of the first."""
    with Tracker(create_model(), build_tiny_tokenizer(), tasks, every_n_steps=4, loggers=[], state=state) as tracker:
        for step in range(state["step"] + 1 if state else 1, last_step + 1):
            tracker.update(step, tokens=10 * step, learning_rate=0.1)
    return tracker


def create_tracker_tasks():
    return [MultipleChoice(CHOICE_ITEMS, name="choices")]
