import pickle
import zlib
from collections import Counter, defaultdict

import pytest
from jsonargparse import ArgumentParser

from evalcallbacks import HellaSwagTiny, MultipleChoice, PassAtK, Probes, Task, evaluate
from evalcallbacks.tasks.registry import create_built_in_tasks
from tests.support.matching import is_match
from tests.support.scripted_model import ScriptedModel, run_and_grade
from tests.support.tiny_models import CustomGPT, build_seeded, build_tiny_tokenizer


def test_default_tasks_have_the_documented_tags_and_version():
    tasks = pickle.loads(pickle.dumps(create_built_in_tasks()))
    tags = [f"{task.name}/{task.metrics[0].name}" for task in tasks]
    assert tags == ["hellaswag_tiny/accuracy", "probes/pass_rate", "pass_at_5/pass_rate"]
    assert [task.fingerprint()["version"] for task in tasks] == [1, 1, 1]


@pytest.mark.parametrize(
    ("task_class", "count", "text_field"), [(HellaSwagTiny, 560, "context"), (Probes, 180, "prompt")]
)
def test_built_in_items_are_unique_with_the_documented_count_and_at_least_five_types(task_class, count, text_field):
    items = task_class().items
    assert len(items) == len({item["id"] for item in items}) == len({item[text_field] for item in items}) == count
    types = Counter(item["type"] for item in items)
    assert len(types) >= 5
    assert min(types.values()) >= 20


def test_each_ending_is_correct_exactly_once_per_group():
    groups = defaultdict(list)
    for item in HellaSwagTiny().items:
        groups[item["group"]].append(item)
    for items in groups.values():
        correct_endings = sorted(item["choices"][item["answer"]] for item in items)
        assert len(set(correct_endings)) == 4
        assert all(sorted(item["choices"]) == correct_endings for item in items)


@pytest.mark.parametrize("limit", [None, 100])
def test_a_model_that_ignores_the_context_scores_at_chance(limit):
    rows = run_and_grade(
        HellaSwagTiny(limit=limit), ScriptedModel(lambda _, choice: -zlib.crc32(choice.encode()) / 1e9)
    )
    assert sum(row["accuracy"] for row in rows) / len(rows) == pytest.approx(0.25)


def test_each_probe_accepts_its_reference_and_rejects_an_empty_completion():
    items = Probes().items
    assert [item["id"] for item in items if not is_match(item, item["reference"]) or is_match(item, "")] == []
    assert all(any(field in item for item in items) for field in ("expect", "expect_exact", "expect_keywords"))


def test_an_untrained_model_is_at_chance():
    results = evaluate(
        build_seeded(CustomGPT, layers=1, block_size=256), build_tiny_tokenizer(), [HellaSwagTiny(), PassAtK(samples=5)]
    )
    assert results["hellaswag_tiny"].metrics["accuracy"].value == pytest.approx(0.25, abs=0.04)
    assert results["pass_at_5"].metrics["pass_rate"].value < 0.05


@pytest.mark.external
def test_a_better_public_model_scores_higher():
    from tests.support.public_models import MODELS, load_model

    results = (evaluate(*load_model(name), [HellaSwagTiny()])["hellaswag_tiny"] for name in MODELS)
    untrained, distilgpt2, smollm = (result.metrics["accuracy"].value for result in results)
    assert untrained == pytest.approx(0.25, abs=0.04)
    assert 0.29 < distilgpt2 < smollm
    assert smollm >= 0.6


def test_tasks_are_built_from_yaml(tmp_path):
    (tmp_path / "quiz.csv").write_text("goal,x,y,label\nSky?,blue,red,0\n")
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--tasks", type=list[Task])
    config = f"""
    tasks:
      - class_path: evalcallbacks.HellaSwagTiny
        init_args: {{limit: 8}}
      - class_path: evalcallbacks.MultipleChoice
        init_args:
          items: {tmp_path / "quiz.csv"}
          fields: {{context: goal, choices: [x, y], answer: label}}
          template: "Q: {{context}}"
      - class_path: evalcallbacks.PassAtK
        init_args: {{k: 2, stop: ["."], check: tests.support.matching.is_match, items: [{{prompt: Once}}]}}
    """
    parsed = parser.parse_string(config)
    tasks = parser.instantiate(parser.parse_string(parser.dump(parsed))).tasks
    assert len(tasks[0].items) == 8
    assert type(tasks[1]) is MultipleChoice
    assert tasks[1].questions() == [{"prompt": "Q: Sky?", "choices": ["blue", "red"], "answer": 0}]
    assert (tasks[2].name, tasks[2].stop, tasks[2].items) == ("pass_at_2", ["."], [{"prompt": "Once"}])
