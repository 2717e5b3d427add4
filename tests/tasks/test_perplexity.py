import math

import pytest
import torch

from evalcallbacks import LanguageModel, Perplexity, SetupError, evaluate
from tests.support import model_zoo as zoo
from tests.support.oracle import compute_reference_logits
from tests.support.tiny_models import TEXT, build_tiny_tokenizer

DOCUMENTS = [*TEXT, "내 친구와 놀았다.", "It"]


def evaluate_perplexity(model, text, **options):
    (result,) = evaluate(model, build_tiny_tokenizer(), [Perplexity(text, **options)]).values()
    return result


def test_the_loss_is_weighted_by_token_and_by_byte_not_by_document():
    model = zoo.build_native_gpt()
    losses = []
    for document in DOCUMENTS:
        ids = [0, *build_tiny_tokenizer().encode(document).ids]
        losses += torch.nn.functional.cross_entropy(
            compute_reference_logits(model, ids[:-1]), torch.tensor(ids[1:]), reduction="none"
        )
    metrics = evaluate_perplexity(model, DOCUMENTS).metrics
    assert metrics["perplexity"].value == pytest.approx(math.exp(sum(losses) / len(losses)), rel=1e-5)
    assert metrics["bits_per_byte"].value == pytest.approx(sum(losses) / math.log(2) / len("".join(DOCUMENTS).encode()))


def test_windows_score_every_token_and_byte_once():
    model = zoo.build_custom_gpt(block_size=7)
    torch.nn.init.zeros_(model.head.weight)
    result = evaluate_perplexity(model, DOCUMENTS)
    assert sum(row["tokens"] for row in result.items) == sum(
        len(build_tiny_tokenizer().encode(text)) for text in DOCUMENTS
    )
    assert sum(row["bytes"] for row in result.items) == pytest.approx(len("".join(DOCUMENTS).encode()))
    assert result.metrics["perplexity"].value == pytest.approx(352, rel=1e-5)


def test_max_tokens_selects_a_deterministic_sample_from_the_whole_text(tmp_path):
    (tmp_path / "held_out.txt").write_text("<|endoftext|>".join(f"{number} {TEXT[0]}" for number in range(1000)))
    first, second = (
        evaluate_perplexity(zoo.build_native_gpt(), tmp_path / "held_out.txt", max_tokens=500) for _ in range(2)
    )
    assert (first.task, sum(row["tokens"] for row in first.items), first.items) == ("held_out", 500, second.items)
    assert max(int(question["prompt"].split()[0]) for question in first.questions[:-1]) > 500


def test_the_windows_are_unchanged_when_max_length_increases():
    task = Perplexity(TEXT)
    lm = LanguageModel(zoo.build_native_gpt(), build_tiny_tokenizer(), max_length=8)
    task.prepare(lm)
    before = task.run(lm)
    lm.max_length = 64
    assert task.run(lm) == before


@pytest.mark.parametrize(
    ("text", "message"), [([" "], "no text"), ([{}], "document 1"), ("no.txt", "no such file"), ("a\nb", "in a list")]
)
def test_invalid_text_is_rejected(text, message):
    with pytest.raises(SetupError, match=message):
        Perplexity(text)


def test_one_task_gets_the_windows_of_each_language_model():
    task = Perplexity([" ".join(TEXT * 20)])
    model = zoo.build_custom_gpt(block_size=1100)
    for max_length, expected in (None, 1024), (1100, 1100):
        task.prepare(LanguageModel(model, build_tiny_tokenizer(), max_length=max_length))
        assert task.window_length == expected


@pytest.mark.parametrize("seed", range(4))
def test_no_forward_pass_is_longer_than_max_tokens(seed):
    model = zoo.build_custom_gpt(block_size=64)
    lengths = []
    model.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    result = evaluate_perplexity(model, [" ".join(TEXT)], max_tokens=40, seed=seed)
    assert sum(row["tokens"] for row in result.items) == 40
    assert max(lengths) <= 40
