import pytest

from evalcallbacks import MultipleChoice
from tests.support.scripted_model import ScriptedModel, render_tagged_chat, run_and_grade
from tests.support.text_fixtures import build_byte_level_tokenizer, run_task


def build_item(context, choices=("Ann", "Bo"), answer=0):
    return {"context": context, "choices": list(choices), "answer": answer}


def get_first_pair(item, **options):
    """Return the first scored pair, and whether the fingerprint records that a blank was filled."""
    task = MultipleChoice([item], **options)
    lm = ScriptedModel(render_chat=render_tagged_chat)
    run_and_grade(task, lm)
    return lm.pairs[0], "blank_filling" in task.fingerprint()


@pytest.mark.parametrize("normalize", ["tokens", "characters", "none"])
def test_a_model_that_memorized_the_sentences_predicts_the_correct_choices(normalize):
    items = [
        build_item("Ann lent Bo a pen, as _ had two.", answer=0),
        build_item("Ann lent Bo a pen, for _ had none.", answer=1),
        build_item("Ice melts at ____ degrees.", ["100", "0"], answer=1),
        build_item("The pen went from Ann to _.", answer=1),
    ]
    texts = [item["context"].replace("____", "_").replace("_", item["choices"][item["answer"]]) for item in items]
    result = run_task(MultipleChoice(items, normalize=normalize), build_byte_level_tokenizer(), texts)
    assert [row["prediction"] for row in result.items] == [0, 1, 1, 1]
    assert result.metrics["bits_per_byte"].value == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize(
    ("item", "expected"),
    [
        (build_item("Ann met Bo. _ waved. Then it rained."), ("Ann met Bo. Ann", " waved. Then it rained.")),
        (build_item("Bo took _'s hat."), ("Bo took Ann", "'s hat.")),
        (build_item("Bo waited for _ in the car."), ("Bo waited for Ann", " in the car.")),
        (build_item("Did _ wave?"), ("Did", " Ann wave?")),
        (build_item("___ waved."), ("", "Ann waved.")),
        (build_item("Ann waved at _."), ("Ann waved at", " Ann.")),
        (build_item("2 + _ = 5", ["3", "4"]), ("2 +", " 3 = 5")),
        (build_item("猫追狗因为_饿了。", ["猫", "狗"]), ("猫追狗因为猫", "饿了。")),
    ],
)
def test_the_choice_replaces_the_blank(item, expected):
    assert get_first_pair(item) == (expected, True)


@pytest.mark.parametrize(
    ("item", "options"),
    [
        (build_item("The file my_notes belongs to"), {}),
        (build_item("The value x_{1} or a[i]_j was named by"), {}),
        (build_item("[0 for _ in range(2)] was written by"), {}),
        (build_item("_ met _ and"), {}),
        (build_item("_ waved. Who was it?"), {}),
        (build_item("_ waved.\nThe answer is"), {}),
        (build_item("_ waved.\nA. Ann.\nB. Bo.", "AB"), {}),
        (build_item("_ waved."), {"template": "Q: {context}\nA:"}),
        (build_item("_ waved."), {"prefill": "It was"}),
        (build_item("_ waved."), {"chat": True}),
    ],
)
def test_the_choice_follows_a_text_that_has_no_blank_to_fill(item, options):
    (context, continuation), is_filled = get_first_pair(item, **options)
    assert item["context"] in context
    assert (continuation.strip(), is_filled) == (item["choices"][0], False)


def test_few_shot_examples_are_filled_and_templated():
    options = {"template": "Text: {context}", "system": "Read.", "shots": 1}
    pair, _ = get_first_pair(build_item("Bo saw _ run."), examples=[build_item("Ann let _ go.", answer=1)], **options)
    assert pair == ("Read.\n\nText: Ann let Bo go.\n\nText: Bo saw Ann", " run.")
