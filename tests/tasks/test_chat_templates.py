import pytest

from evalcallbacks import MultipleChoice, Probes, SetupError
from tests.support.text_fixtures import add_chat_template, build_byte_level_tokenizer, run_task

ITEM = {"context": "Sky?", "choices": ["red", "blue"], "answer": 1}
PROBE = {"prompt": "Sky?", "expect": "blue", "reference": "blue"}
TURNS = "{% for turn in messages %}[{{ turn.role }}]{{ turn.content }}{% endfor %}"
PLAIN = TURNS + "{% if add_generation_prompt %}[assistant]{% endif %}"
# As DeepSeek-R1: the generation prompt opens the block.
OPENS_BLOCK = PLAIN + "{{ '<think>\n' if enable_thinking is not false else '' }}"
# As Qwen3: the model opens the block, and a last reply is written with an empty one.
EMPTY_BLOCK = PLAIN.replace(
    "{{ turn.content }}",
    "{{ '<think>\n\n</think>\n\n' if loop.last and turn.role == 'assistant' else '' }}{{ turn.content }}",
)
HARMONY = (
    "{% for turn in messages %}<|start|>{{ turn.role }}{{ '<|channel|>final' if turn.role == 'assistant' else '' }}"
    "<|message|>{{ turn.content }}<|end|>{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
CLOSED_CONTEXT = "[user]Sky?[assistant]<think>\n\n</think>\n\n"


def run_chat(task, template, texts=()):
    return run_task(task, add_chat_template(build_byte_level_tokenizer(), template), list(texts))


@pytest.mark.parametrize(
    ("template", "context"),
    [
        (OPENS_BLOCK, CLOSED_CONTEXT),
        (EMPTY_BLOCK, CLOSED_CONTEXT),
        (HARMONY, "<|start|>user<|message|>Sky?<|end|><|start|>assistant<|channel|>final<|message|>"),
    ],
    ids=["opens_block", "empty_block", "harmony"],
)
@pytest.mark.parametrize(("prefill", "choice"), [(None, "blue"), ("It is", " blue")])
def test_choices_are_scored_after_the_reasoning_block(template, context, prefill, choice):
    context += prefill or ""
    task = MultipleChoice([ITEM], chat=True, prefill=prefill)
    result = run_chat(task, template, [context + choice])
    assert task.get_requests()[0].pairs[1] == (context, choice)
    assert result.items[0]["logprobs"][1] == pytest.approx(0, abs=1e-4)
    assert result.fingerprint["reasoning_blocks"] == 1


def test_a_block_that_a_plain_template_opens_is_closed_before_the_choices():
    task = MultipleChoice([ITEM], template="{context}\n<think>\n")
    run_chat(task, PLAIN)
    assert task.get_requests()[0].pairs[1] == ("Sky?\n<think>\n\n</think>\n\n", "blue")


def test_a_probe_reasons_in_the_open_block_and_its_reference_is_scored_after_it():
    task = Probes([PROBE], chat=True, stop="\n", max_new_tokens=40)
    (row,) = run_chat(task, OPENS_BLOCK, ["[user]Sky?[assistant]<think>\nRed?\nNo.</think>\nBlue\nx"]).items
    assert row["completions"] == ["Blue"]
    assert task.get_requests()[1].pairs == ((CLOSED_CONTEXT, "blue"),)


def test_a_reference_with_its_own_reasoning_continues_the_open_block():
    task = Probes([PROBE | {"reference": "Hm.</think>blue"}], chat=True)
    run_chat(task, OPENS_BLOCK)
    assert task.get_requests()[1].pairs == (("[user]Sky?[assistant]<think>\n", "Hm.</think>blue"),)


def test_chat_template_kwargs_reach_the_template_and_the_fingerprint():
    task = MultipleChoice([ITEM], chat=True, chat_template_kwargs={"enable_thinking": False})
    fingerprint = run_chat(task, OPENS_BLOCK).fingerprint
    assert task.get_requests()[0].pairs[1] == ("[user]Sky?[assistant]", "blue")
    other = MultipleChoice([ITEM], chat=True, chat_template_kwargs={"enable_thinking": True})
    assert run_chat(other, OPENS_BLOCK).fingerprint["chat_template_kwargs"] != fingerprint["chat_template_kwargs"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chat": True, "chat_template_kwargs": {"enable_think": False}}, "'enable_think'"),
        ({"chat": True, "chat_template_kwargs": {"add_generation_prompt": False}}, "'add_generation_prompt'"),
        ({"chat": True, "chat_template_kwargs": "enable_thinking"}, "dict"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "chat=True"),
    ],
)
def test_chat_template_kwargs_that_would_be_ignored_are_rejected(options, message):
    with pytest.raises(SetupError, match=f"chat_template_kwargs.*{message}"):
        run_chat(MultipleChoice([ITEM], **options), OPENS_BLOCK)


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("{% if strftime_now is defined %}{% set d = strftime_now('%d %b %Y') %}{% endif %}{{ d }}", "26 Jul 2024"),
        ("\n{{ 'On ' + strftime_now('%Y-%m-%d %H:%M:%S') }}", "\nOn 2024-07-26 00:00:00"),
        ("{% macro f(format) %}{{ strftime_now(format) }}{% endmacro %}{{ f('%B %-d') }}", "July 26"),
    ],
)
def test_a_template_that_reads_the_current_time_gets_a_fixed_date(header, expected):
    task = MultipleChoice([ITEM], chat=True)
    assert run_chat(task, header + PLAIN).fingerprint["chat_template_date"] == 1
    assert task.get_requests()[0].pairs[0] == (f"{expected}[user]Sky?[assistant]", "red")


def test_an_ordinary_chat_task_keeps_the_fingerprint_keys_of_version_0_1():
    keys = {"task", "items", "count", "template", "chat", "system", "prefill", "delimiter", "chat_template"}
    assert run_chat(MultipleChoice([ITEM], chat=True), PLAIN).fingerprint.keys() == keys | {"normalize", "tokenizer"}
