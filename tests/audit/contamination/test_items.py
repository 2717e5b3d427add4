import json
import random
import re

import pytest

from evalcallbacks import HellaSwagTiny, Metric, MultipleChoice, Probes, Task
from evalcallbacks.audit.contamination.items import (
    find_contamination,
    get_item_texts,
    get_question_texts,
    search_training_text,
    to_run_metadata,
)
from evalcallbacks.data.items import load_choice_items

ITEMS = [
    {"context": "Mia left her yellow boots beside the pond, so", "choices": ["it rained.", "the frogs moved in."]},
    {"context": "The baker ran out of flour on Monday and", "choices": ["sang all night.", "closed the shop early."]},
    {"context": "The cat", "choices": ["flew.", "sat down."]},
    {"context": "A dog", "choices": ["read.", "barked."]},
]


class CustomTask(Task):
    metrics = (Metric("score"),)
    run = grade = None

    def __init__(self, name, question_rows):
        self.name = name
        self.question_rows = question_rows

    def questions(self):
        return self.question_rows


def test_matches_are_reported_per_task_and_short_items_separately(tmp_path):
    text = tmp_path / "train.txt"
    text.write_text("The cat sat down.\nSue left her yellow boots beside the pond, so the frogs moved in.\n")
    tasks = [
        MultipleChoice([item | {"answer": 1} for item in ITEMS], template="Choose the best ending of this: {context}"),
        CustomTask("nothing", []),
        Probes([{"prompt": "Sue left her yellow boots beside the", "expect": ["pond"]}]),
        CustomTask("own", [{"prompt": "her yellow boots beside the pond, so the frogs"}]),
    ]
    results = find_contamination(tasks, text)
    stored = json.loads(json.dumps(to_run_metadata(results)))["contamination"]
    counts = {"items": 4, "exact": 0, "near": 1, "short": 2}
    assert stored["multiple_choice"] == {"text": str(text), **counts, "leaked": [0], "share": 0.25}
    assert {name: entry["exact"] for name, entry in stored.items()} == {"multiple_choice": 0, "probes": 1, "own": 1}
    assert [match and match.line for match in results["multiple_choice"].short.values()] == [1, None]
    assert f"1 of 4 items are in the training text (0 exact), such as item 1 in {text}, line 2" in (
        results["multiple_choice"].format_summary()
    )


def test_item_text_has_the_messages_and_answer_without_the_system_prompt():
    turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), ("user", "Capital of Peru?")]
    chat = {"messages": [{"role": role, "content": content} for role, content in turns], "expect": ["Lima"]}
    keywords = {"prompt": "He cried because", "expect_keywords": ["hurt"]}
    assert [text.strip() for text in get_item_texts([chat, keywords])] == [
        "Hi\nHello\nCapital of Peru? Lima",
        "He cried because hurt",
    ]


def test_question_text_excludes_the_template_and_few_shot_examples():
    prompts = [
        f"Which {word} is the longest one in all the world?" for word in ("river", "road", "wall", "bridge", "cave")
    ]
    questions = [
        {"prompt": f"Read with care.\n\nExample {n}\n\n{text[:-1]} {n}\nAnswer:", "choices": ["x", "y"], "answer": 1}
        for n, text in enumerate(prompts)
    ]
    assert get_question_texts(questions)[2] == "Which wall is the longest one in all the world 2 y"


def build_multi_paragraph_task():
    contexts = [f"{ITEMS[0]['context']}\n\n{ITEMS[1]['context']}", ITEMS[1]["context"]]
    return MultipleChoice([ITEMS[1] | {"context": context, "answer": 1} for context in contexts])


@pytest.mark.parametrize("task", [HellaSwagTiny, Probes, build_multi_paragraph_task])
def test_stored_questions_give_the_same_texts_as_items(task):
    assert get_question_texts(task().questions()) == get_item_texts(task().items)


def test_leaked_item_file_is_found_despite_interleaved_distractors(tmp_path):
    task = HellaSwagTiny()
    (tmp_path / "leak.txt").write_text("\n".join(json.dumps(item) for item in task.items))
    result = find_contamination([task], tmp_path / "leak.txt")["hellaswag_tiny"]
    assert len(result.leaked) + len(result.short) == len(task.items)


@pytest.mark.external
def test_full_recall_and_under_one_percent_false_positives_on_real_text(data_dir, tmp_path):
    fields = {"context": "ctx", "choices": "endings", "answer": "label"}
    public_items = load_choice_items(data_dir / "benchmarks/hellaswag_val_2000.jsonl", fields=fields)
    texts = {"hellaswag": get_item_texts(public_items), "hellaswag_tiny": get_item_texts(HellaSwagTiny().items)}
    files = ("tinystories/train.txt", "benchmarks/wikitext2_valid.txt")
    lines = [line for file in files for line in (data_dir / file).read_text(encoding="utf-8").splitlines()]
    (tmp_path / "clean.txt").write_text("\n".join(lines), encoding="utf-8")
    for name, clean in search_training_text(texts, tmp_path / "clean.txt").items():
        print(name, "clean:", clean.format_summary())
        assert len(clean.leaked) / clean.item_count < 0.01

    def replace_one_word(text):
        return re.sub(r"\b[A-Za-z]{3,}\b", "Zelda", text, count=1)

    rng = random.Random(0)
    for perturb in (str, str.swapcase, lambda text: text.replace(" ", " \n  "), replace_one_word):
        contaminated = list(lines)
        for text in [text for task_texts in texts.values() for text in task_texts]:
            contaminated[rng.randrange(len(contaminated))] += " " + perturb(text)
        (tmp_path / "planted.txt").write_text("\n".join(contaminated), encoding="utf-8")
        for result in search_training_text(texts, tmp_path / "planted.txt").values():
            assert len(result.leaked) + len(result.short) == result.item_count
            assert perturb is replace_one_word or (
                result.exact_count == len(result.leaked) and all(result.short.values())
            )


def test_correct_choice_fills_the_blank_in_the_item_text():
    item = {"context": "The cup hit the wall, and the _ shattered.", "choices": ["wall", "cup"], "answer": 1}
    expected = ["The cup hit the wall, and the cup shattered."]
    assert get_item_texts([item]) == expected
    assert get_question_texts(MultipleChoice([item]).questions()) == expected
