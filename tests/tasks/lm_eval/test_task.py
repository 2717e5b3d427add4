"""Compares `LMEval` with standalone lm-eval for every output type, on a tiny model."""

import copy
import json
import math
import pickle
import random
from pathlib import Path

import numpy as np
import pytest

from evalcallbacks import LMEval, MultipleChoice, SetupError, evaluate
from evalcallbacks.tasks.lm_eval.loader import get_filter_names, load_tasks
from tests.support.scripted_model import ScriptedModel, run_and_grade
from tests.support.text_fixtures import INDENT_MERGES, add_chat_template, build_byte_level_tokenizer, run_task
from tests.support.tiny_models import EOS_TOKEN, TEXT, build_seeded, build_tiny_tokenizer

pytestmark = pytest.mark.external

WORDS = " ".join(TEXT).split()
CHAT = (
    "{% for turn in messages %}<{{ turn.role }}>\n{{ turn.content }}" + EOS_TOKEN + "{% endfor %}"
    "{% if add_generation_prompt %}<assistant>\n{% endif %}"
)


def build_metric_list(*names):
    return [{"metric": name} for name in names]


CHOICE = {"output_type": "multiple_choice", "doc_to_text": "Q: {{text}}\nA:", "doc_to_choice": "words"}
CHOICE |= {"doc_to_target": "label", "metric_list": build_metric_list("acc", "acc_norm")}
GENERATE = {"output_type": "generate_until", "doc_to_text": "{{text}}", "doc_to_target": "{{words[0]}}"}
GENERATE |= {
    "generation_kwargs": {"until": ["e"], "max_gen_toks": 6},
    "metric_list": build_metric_list("exact_match", "chrf"),
}
FIRST = {"function": "take_first"}
LOWER = {"function": "lowercase"}
TASK_SETTINGS = {
    "choice": CHOICE
    | {"metric_list": build_metric_list("acc", "acc_norm", "acc_mutual_info", "f1", "mcc", "brier_score")},
    "few_shot": CHOICE | {"num_fewshot": 2, "fewshot_split": "test", "description": "A quiz.\n\n"},
    "contexts": CHOICE | {"doc_to_text": "label", "doc_to_target": "text"},
    "cloze": {"output_type": "loglikelihood", "doc_to_text": "{{text}}", "doc_to_target": " {{words[0]}}"},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{(text + ' ') * 12}}"},
    "generate": GENERATE,
    "filters": GENERATE | {"filter_list": [{"name": "a", "filter": [FIRST]}, {"name": "b", "filter": [LOWER, FIRST]}]},
}


@pytest.fixture(scope="module")
def build_config(tmp_path_factory):
    directory = tmp_path_factory.mktemp("harness")
    rng = random.Random(0)

    def build(settings, name="quiz", count=24):
        path = directory / f"{count}.jsonl"
        if not path.exists():
            rows = (
                {"text": " ".join(rng.sample(WORDS, 4)), "words": rng.sample(sorted(set(WORDS)), 2), "label": n % 2}
                for n in range(count)
            )
            path.write_text("\n".join(map(json.dumps, rows)))
        data = {"data_files": {"test": str(path)}, "cache_dir": str(directory)}
        return {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test", **settings}

    return build


@pytest.fixture(scope="module")
def tiny_gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    shape = {"vocab_size": 352, "n_positions": 192, "n_embd": 32, "n_layer": 1, "n_head": 2, "initializer_range": 0.3}
    model = build_seeded(GPT2LMHeadModel, GPT2Config(**shape, bos_token_id=0, eos_token_id=0)).eval()
    return model, PreTrainedTokenizerFast(
        tokenizer_object=build_tiny_tokenizer(), eos_token=EOS_TOKEN, chat_template=CHAT
    )


def run_standalone(tiny_gpt2, spec, name="quiz", include_path=None, **options):
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=include_path, include_defaults=False)
    lm = HFLM(tiny_gpt2[0], tokenizer=tiny_gpt2[1])
    output = simple_evaluate(lm, tasks=[copy.deepcopy(spec)], task_manager=manager, bootstrap_iters=0, **options)
    reported = {key: value for key, value in output["results"][name].items() if "," in key and "stderr" not in key}
    return {key.removesuffix(",none").replace(",", "_"): value for key, value in reported.items()}


def assert_metrics_close(result, expected):
    assert expected
    assert {name: result.metrics[name].value for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-9)


@pytest.mark.parametrize("kind", TASK_SETTINGS)
def test_each_kind_of_task_gives_lm_evals_metrics(kind, build_config, tiny_gpt2):
    spec = build_config(TASK_SETTINGS[kind])
    assert_metrics_close(evaluate(*tiny_gpt2, [LMEval(spec)])["quiz"], run_standalone(tiny_gpt2, spec))


@pytest.mark.parametrize("prefix", [None, "It is"])
def test_a_chat_task_gives_lm_evals_metrics(prefix, build_config, tiny_gpt2):
    spec = build_config(
        TASK_SETTINGS["few_shot"] | {"gen_prefix": prefix, "metric_list": build_metric_list("acc", "brier_score")}
    )
    expected = run_standalone(tiny_gpt2, spec, apply_chat_template=True, system_instruction="Be brief.", num_fewshot=1)
    assert_metrics_close(evaluate(*tiny_gpt2, [LMEval(spec, chat=True, system="Be brief.", shots=1)])["quiz"], expected)


@pytest.mark.parametrize("by_size", [True, False])
def test_a_group_averages_as_lm_eval_does_and_its_tasks_are_types(by_size, build_config, tiny_gpt2, tmp_path):
    members = [build_config(CHOICE, "large"), build_config(CHOICE, "small", 5)]
    spec = {"group": "both", "task": members, "aggregate_metric_list": [{"metric": "acc", "weight_by_size": by_size}]}
    result = evaluate(*tiny_gpt2, [LMEval(spec)])["both"]
    (tmp_path / "both.yaml").write_text(json.dumps(spec))
    assert_metrics_close(result, run_standalone(tiny_gpt2, "both", "both", tmp_path))
    assert LMEval(tmp_path / "both.yaml").fingerprint() == LMEval(spec).fingerprint()
    assert [name.split("::")[-1] for name in result.by_type] == ["large", "small"]


def test_private_lm_eval_names_exist(build_config):
    from lm_eval.tasks._index import TaskIndex
    from lm_eval.tasks._yaml_loader import load_yaml

    assert callable(TaskIndex.entry_from_config)
    assert callable(load_yaml)
    (task,) = load_tasks(build_config(TASK_SETTINGS["filters"]), None, None).tasks
    assert get_filter_names(task) == ["a", "b"]


def test_a_limit_is_a_seeded_sample_of_the_same_items(build_config):
    def get_questions(**options):
        task = LMEval(build_config(CHOICE), **options)
        return {
            row["id"]: question
            for row, question in zip(run_and_grade(task, ScriptedModel()), task.questions(), strict=True)
        }

    all_questions = get_questions()
    sample = get_questions(limit=6)
    assert len(sample) == 6
    assert all(all_questions[name] == question for name, question in sample.items())
    assert (
        list(all_questions)[:6] != list(sample) == list(get_questions(limit=6)) != list(get_questions(limit=6, seed=1))
    )


def test_a_nan_logprob_gives_nan_accuracy_and_no_prediction(build_config):
    rows = run_and_grade(LMEval(build_config(CHOICE)), ScriptedModel(lambda *_: math.nan))
    assert all(math.isnan(row["acc"]) and row["prediction"] is None for row in rows)


def test_chance_is_set_only_for_items_with_one_correct_choice(build_config):
    task = LMEval(build_config(CHOICE), metric="acc_norm")
    assert [(metric.name, metric.chance) for metric in task.metrics[:2]] == [("acc_norm", 0.5), ("acc", 0.5)]
    custom_results = build_config(CHOICE | {"process_results": lambda doc, results: {"acc": 1, "acc_norm": 1}})
    assert [metric.chance for metric in LMEval(custom_results).metrics] == [None, None]


def test_a_randomized_task_is_deterministic_and_preserves_the_global_rng_state(build_config):
    spec = build_config(CHOICE | {"doc_to_text": lambda doc: f"{random.random()} {np.random.rand()} {doc['text']}"})
    first = LMEval(spec).questions()
    random.random()
    np.random.rand()
    before = pickle.dumps((random.getstate(), np.random.get_state()))
    task = LMEval(spec)
    run_and_grade(task, ScriptedModel())
    assert task.questions() == first
    assert pickle.dumps((random.getstate(), np.random.get_state())) == before


def test_an_unpickled_task_gives_the_same_rows(build_config):
    task = LMEval(build_config(TASK_SETTINGS["few_shot"]), limit=5)
    lm = ScriptedModel(lambda *pair: -len("".join(pair)))
    restored = pickle.loads(pickle.dumps(task))
    assert run_and_grade(restored, lm) == run_and_grade(task, lm)
    assert restored.fingerprint() == task.fingerprint()


def test_a_yaml_config_loads_by_path_or_by_name(build_config, tmp_path):
    (tmp_path / "custom.yaml").write_text(json.dumps(build_config(CHOICE)))
    tasks = [LMEval(build_config(CHOICE)), LMEval(tmp_path / "custom.yaml"), LMEval("quiz", include_path=tmp_path)]
    assert [(task.name, task.fingerprint()) for task in tasks] == [("quiz", tasks[0].fingerprint())] * 3


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        (CHOICE, {"metric": "bleu"}, "metric.*acc, acc_norm"),
        (CHOICE | {"num_fewshot": 0}, {"shots": 2}, "num_fewshot=0"),
        (CHOICE | {"doc_to_text": "{{missing}}"}, {}, "could not load quiz.*missing"),
        (GENERATE | {"unsafe_code": True}, {}, "would run generated code"),
        (GENERATE | {"generation_kwargs": {"num_beams": 4}}, {}, "num_beams=4"),
    ],
)
def test_unsupported_settings_are_rejected_at_construction(settings, options, message, build_config):
    with pytest.raises(SetupError, match=message):
        LMEval(build_config(settings), **options)


@pytest.mark.parametrize("spec", ["missing.yaml", {"output_type": "multiple_choice"}])
def test_an_invalid_config_is_rejected(spec):
    with pytest.raises(SetupError, match="is not an lm-eval config"):
        LMEval(spec)


def test_an_unknown_task_name_suggests_similar_names():
    with pytest.raises(SetupError, match=r"no task named 'helaswag' \(similar: hellaswag"):
        LMEval("helaswag")


def test_the_task_runs_during_training_and_gets_a_verdict(build_config, tiny_gpt2, tmp_path):
    import lightning
    import torch

    from evalcallbacks import BenchmarkCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = copy.deepcopy(tiny_gpt2[0]).train()

        def training_step(self, batch):
            return self.model(batch, labels=batch).loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    module = Module()
    task = LMEval(build_config(CHOICE))
    callback = BenchmarkCallback(tiny_gpt2[1], [task], every_n_steps=1)
    trainer = lightning.Trainer(max_steps=3, callbacks=[callback], default_root_dir=tmp_path, accelerator="cpu")
    trainer.fit(module, torch.utils.data.DataLoader(torch.arange(96).view(6, 16), batch_size=2))
    expected = run_standalone((module.model.eval(), tiny_gpt2[1]), build_config(CHOICE))
    assert trainer.callback_metrics["quiz/acc"].item() == pytest.approx(expected["acc"])
    assert "quiz/acc" in callback.verdicts


def test_a_blank_is_scored_as_lm_eval_scores_winogrande(build_config, tiny_gpt2):
    sentence = "{text} {words[0]} {words[1]}, so _ went home."
    settings = {
        "doc_to_text": "label",
        "doc_to_choice": lambda doc: [sentence.format(**doc).split("_")[0] + word for word in doc["words"]],
        "doc_to_target": lambda doc: "went home.",
    }
    spec = build_config(CHOICE | settings)
    rows = map(json.loads, Path(spec["dataset_kwargs"]["data_files"]["test"]).read_text().splitlines())
    items = [{"context": sentence.format(**row), "choices": row["words"], "answer": row["label"]} for row in rows]
    results = evaluate(*tiny_gpt2, [MultipleChoice(items, name="blanks"), LMEval(spec)])
    assert results["blanks"].metrics["accuracy"].value == pytest.approx(run_standalone(tiny_gpt2, spec)["acc"])
    for actual, expected in zip(results["blanks"].items, results["quiz"].items, strict=True):
        assert actual["logprobs"] == pytest.approx(expected["logprobs"], abs=1e-3)


def test_prompts_are_not_healed_and_filters_get_the_answer_without_special_tokens(build_config):
    tokenizer = build_byte_level_tokenizer(INDENT_MERGES, ["<sep>"])
    generation = {"doc_to_text": "Q:\n", "generation_kwargs": {"until": ["."], "max_gen_toks": 40}}
    task = LMEval(build_config(GENERATE | generation), limit=1)
    result = run_task(task, tokenizer, ["Q:\n<think>Hm.</think>a<sep>b."])
    assert task.get_requests()[0].prompts == ("Q:\n",)
    assert result.items[0]["completions"] == ["ab"]


@pytest.mark.parametrize(("enable_thinking", "context_end"), [(True, "<think>\n</think>\n\n"), (False, "<assistant>")])
def test_choices_are_not_scored_inside_a_reasoning_block(enable_thinking, context_end, build_config):
    tokenizer = add_chat_template(build_byte_level_tokenizer(), CHAT + "{{ '<think>' if enable_thinking else '' }}")
    task = LMEval(build_config(CHOICE), limit=1, chat=True, chat_template_kwargs={"enable_thinking": enable_thinking})
    result = run_task(task, tokenizer, [])
    assert all(context.endswith(context_end) for context, _ in task.get_requests()[0].pairs)
    assert ("reasoning_blocks" in result.fingerprint) == enable_thinking
