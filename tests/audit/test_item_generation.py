import json
import random
import textwrap
import zlib
from collections import Counter

import pytest
import torch
from tokenizers import ByteLevelBPETokenizer, Tokenizer

from evalcallbacks import MultipleChoice, SetupError, evaluate
from evalcallbacks.audit.item_checks import check_items
from evalcallbacks.audit.item_generation import make_items
from evalcallbacks.tasks.prompts import join_context_and_answer
from evalcallbacks.tinylm.story_generator import generate_stories
from tests.support.korean_text import generate_diary_entries
from tests.support.scripted_model import ScriptedModel, run_and_grade
from tests.support.tiny_models import CustomGPT, build_seeded


def generate_unspaced_documents(count, seed):
    rng = random.Random(seed)
    characters = [chr(0x4E00 + code) for code in range(300)]
    return [
        "".join("".join(rng.choices(characters, k=rng.randint(6, 30))) + "。" for _ in range(9)) for _ in range(count)
    ]


TEXTS = {
    "english": lambda: list(generate_stories(150)),
    "korean": lambda: list(generate_diary_entries(60, 0)),
    "unspaced": lambda: generate_unspaced_documents(60, 0),
    "one wrapped document": lambda: [textwrap.fill(" ".join(generate_stories(150)), 70)],
    "no punctuation": lambda: [
        " ".join(generate_stories(150)).lower().translate(dict.fromkeys(map(ord, '.!?",\n'), " "))
    ],
}


def write_documents(path, documents):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
    return path


@pytest.fixture(scope="module", params=TEXTS)
def generated(request, tmp_path_factory):
    documents = TEXTS[request.param]()
    return documents, make_items(write_documents(tmp_path_factory.mktemp("make") / "text.jsonl", documents), count=120)


def test_correct_choice_continues_the_source_text_exactly(generated):
    documents, items = generated
    corpus = "\0".join(documents)
    assert len(items) == 120
    assert all(
        "".join(join_context_and_answer(item["context"], item["choices"][item["answer"]])) in corpus for item in items
    )
    assert max(len(item["context"].encode()) for item in items) <= 160


def test_choices_have_similar_lengths_and_each_is_correct_once(generated):
    _, items = generated
    assert all(max(map(len, item["choices"])) <= 1.2 * min(map(len, item["choices"])) for item in items)
    assert set(Counter((item["group"], item["answer"]) for item in items).values()) == {1}
    assert check_items(items).flaws == []


def test_a_model_that_ignores_the_context_scores_exactly_chance(generated):
    context_free_model = ScriptedModel(lambda _, ending: -zlib.crc32(ending.strip().encode()) / 1e8)
    assert sum(row["accuracy"] for row in run_and_grade(MultipleChoice(generated[1]), context_free_model)) == 30


def test_seed_determines_the_items_and_sampling_covers_the_corpus(tmp_path):
    documents = [f"Story {n} goes so. {story}" for n, story in enumerate(generate_stories(1000))]
    text = write_documents(tmp_path / "text.jsonl", documents)
    items = make_items(text, count=60, choices=3)
    assert items == make_items(text, count=60, choices=3) != make_items(text, count=60, choices=3, seed=1)
    document_indices = [next(n for n, story in enumerate(documents) if item["context"] in story) for item in items]
    assert {index // 250 for index in document_indices} == {0, 1, 2, 3}
    assert {len(item["choices"]) for item in items} == {3}


def test_passages_in_the_training_text_are_excluded(tmp_path):
    documents = generate_unspaced_documents(80, 0)
    text = write_documents(tmp_path / "text.jsonl", documents)
    train = write_documents(tmp_path / "train.jsonl", documents[:40])
    assert any(item["context"] in "".join(documents[:40]) for item in make_items(text, count=80))
    assert not any(item["context"] in "".join(documents[:40]) for item in make_items(text, count=80, train=train))
    with pytest.raises(SetupError, match=r"passages are in .*text\.jsonl"):
        make_items(text, train=text)


@pytest.mark.parametrize("text", ["", "Too short.", "The same few words come again and again. " * 500, "x" * 9000])
def test_text_that_yields_too_few_items_is_rejected(tmp_path, text):
    with pytest.raises(SetupError, match="too short or too repetitive"):
        make_items(write_documents(tmp_path / "text.jsonl", [text]))


def measure_accuracy_before_and_after_training(train, held_out, steps):
    """Return the accuracy of 12 untrained GPTs (to average out sampling noise), and of the first after training."""
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(train[:1000], vocab_size=768, special_tokens=["<|endoftext|>"], show_progress=False)
    tokenizer = Tokenizer.from_str(bpe.to_str())
    tokens = torch.tensor([token for encoding in tokenizer.encode_batch(train) for token in encoding.ids])
    models = [build_seeded(CustomGPT, 768, width=48, block_size=96, seed=seed) for seed in range(12)]
    model = models[0]
    task = MultipleChoice(held_out)
    optimizer = torch.optim.AdamW(model.parameters(), 6e-3)
    generator = torch.Generator().manual_seed(0)
    before = [evaluate(untrained, tokenizer, [task])[task.name].metrics["accuracy"].value for untrained in models]
    for _ in range(steps):
        batch = tokens[torch.randint(len(tokens) - 97, (8, 1), generator=generator) + torch.arange(97)]
        torch.nn.functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
    after = evaluate(model, tokenizer, [task])[task.name].metrics["accuracy"]
    print(f"{len(task.items)} items: {before} untrained, {after} after {steps} steps")
    return before, after


@pytest.mark.slow
def test_a_korean_benchmark_starts_at_chance_and_rises(tmp_path):
    items = make_items(write_documents(tmp_path / "held_out.jsonl", generate_diary_entries(300, seed=1)))
    before, after = measure_accuracy_before_and_after_training(list(generate_diary_entries(2000, seed=0)), items, 400)
    assert sum(before) / len(before) == pytest.approx(0.25, abs=0.015)
    assert after.low > max(before)


@pytest.mark.external
def test_an_english_benchmark_starts_at_chance_and_rises(data_dir):
    train = data_dir / "tinystories/train.txt"
    held_out = data_dir / "tinystories/valid.txt"
    documents = train.read_text(encoding="utf-8").split("<|endoftext|>")[:2000]
    before, after = measure_accuracy_before_and_after_training(documents, make_items(held_out, train=train), 400)
    assert sum(before) / len(before) == pytest.approx(0.25, abs=0.015)
    assert after.low > max(before)
