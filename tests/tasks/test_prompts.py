import pytest

from evalcallbacks import MultipleChoice, Probes, SetupError
from evalcallbacks.tasks.prompts import join_context_and_answer
from tests.support.scripted_model import ScriptedModel, render_tagged_chat, run_and_grade

ITEM = {"context": "Sky?", "choices": ["blue", "red"], "answer": 0, "Subject": "colours"}
EXAMPLE = {"context": "Grass?", "choices": ["red", "green"], "answer": 1, "subject": "plants"}


def get_first_pair(items, render_chat=render_tagged_chat, **options):
    lm = ScriptedModel(render_chat=render_chat)
    run_and_grade(MultipleChoice(items, **options), lm)
    return lm.pairs[0]


def build_chat_item(*turns):
    return {"messages": [{"role": role, "content": text} for role, text in turns], "choices": ["a", "b"], "answer": 0}


@pytest.mark.parametrize(
    ("context", "choice", "pair"),
    [
        ("He", " ran", ("He", " ran")),
        ("He said:\n", "Go", ("He said:", "\nGo")),
        ("He ran", ", then sat", ("He ran", ", then sat")),
        ("Tom", "'s hat", ("Tom", "'s hat")),
        ("He said,", '"Go."', ("He said,", ' "Go."')),
        ("Half is", ".5", ("Half is", " .5")),
        ("", "He ran", ("", "He ran")),
        ("他饿了。", "他吃饭", ("他饿了。", "他吃饭")),
        ("Answer:", "朋友", ("Answer:", " 朋友")),
        ("그는", "달렸다", ("그는", " 달렸다")),
    ],
)
def test_context_and_choice_are_joined_with_conventional_spacing(context, choice, pair):
    assert join_context_and_answer(context, choice) == pair


def test_a_plain_prompt_is_system_examples_template_and_prefill():
    options = {"template": "{subject}: {prompt}", "system": "Quiz.", "prefill": "It is"}
    assert get_first_pair([ITEM], shots=1, examples=[EXAMPLE], **options) == (
        "Quiz.\n\nplants: Grass? It is green\n\ncolours: Sky? It is",
        " blue",
    )


def test_chat_examples_are_turns_and_the_reply_has_no_leading_space():
    assert get_first_pair([ITEM], chat=True, system="Quiz.", shots=1, examples=[EXAMPLE]) == (
        "<system>Quiz.</><user>Grass?</><assistant>green</><user>Sky?</><assistant>",
        "blue",
    )


def test_an_items_system_prompt_and_prefill_override_the_tasks():
    item = build_chat_item(("system", "Own."), ("user", "Sky?"), ("assistant", "It is"))
    assert get_first_pair([item], system="Task.", prefill="So") == (
        "<system>Own.</><user>Sky?</><assistant>It is",
        " a",
    )


@pytest.mark.parametrize(
    ("before_reply", "header", "pair"), [("", "A:\n", ("U:Sky?A:\n", "blue")), (" ", "A:", ("U:Sky?A:", " blue"))]
)
def test_a_choice_follows_the_header_as_the_template_writes_a_reply(before_reply, header, pair):
    def render(messages):
        prefixes = {"user": "U:", "assistant": header + before_reply}
        return "".join(prefixes[turn["role"]] + turn["content"] for turn in messages) + header

    assert get_first_pair([ITEM], render, chat=True) == pair


def test_chat_without_a_chat_template_is_rejected():
    with pytest.raises(SetupError, match="no chat template"):
        get_first_pair([build_chat_item(("user", "Sky?"))], None)


@pytest.mark.parametrize(("template", "message"), [("{topic}", "row 1.*topic"), ("{", "malformed"), ("Q:", "no field")])
def test_an_invalid_template_is_rejected_at_construction(template, message):
    with pytest.raises(SetupError, match=message):
        MultipleChoice([ITEM], template=template)


def test_an_item_with_two_prompt_fields_requires_a_template():
    item = ITEM | {"context": "A tale.", "question": "Sky?"}
    with pytest.raises(SetupError, match='"context" and "question" are both given'):
        MultipleChoice([item])
    with pytest.raises(SetupError, match='"context" and "prompt" are both given'):
        Probes([{"context": "A tale.", "prompt": "Sky?", "expect": "blue"}])
    assert get_first_pair([item], template="{context}\n{question}")[0] == "A tale.\nSky?"


def test_braces_in_an_item_are_literal():
    assert get_first_pair([ITEM | {"context": "{answer}"}], template="Q: {context}")[0] == "Q: {answer}"


def test_trailing_spaces_are_removed_from_the_prompt_and_the_completion():
    lm = ScriptedModel(complete=lambda *_: "    return 1")
    rows = run_and_grade(Probes([{"prompt": "def f():\n    ", "expect": ["return"]}]), lm)
    assert lm.prompts == ["def f():\n"]
    assert rows[0]["completions"] == ["return 1"]


def test_the_first_prompt_is_printed_only_if_it_differs_from_the_item(capsys):
    get_first_pair([ITEM, EXAMPLE])
    get_first_pair([ITEM | {"context": "Sky?\x1b[2J"}, EXAMPLE], chat=True)
    [message] = capsys.readouterr().err.splitlines()
    assert "<user>Sky?\\x1b[2J</><assistant>" in message


def test_the_chat_template_is_in_the_fingerprint():
    def render_other_chat(messages):
        return "!" + render_tagged_chat(messages)

    task = MultipleChoice([ITEM], chat=True)
    fingerprints = []
    for render in (render_tagged_chat, render_other_chat):
        lm = ScriptedModel(render_chat=render)
        run_and_grade(task, lm)
        fingerprints.append(task.fingerprint()["chat_template"])
    assert fingerprints[0] != fingerprints[1]
    assert lm.pairs[0][0].startswith("!")
