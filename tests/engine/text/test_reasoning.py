import numpy as np
import pytest

from evalcallbacks import LanguageModel, Probes
from evalcallbacks.engine.text.stopping import StoppingCriteria
from tests.support.text_fixtures import MemorizingModel, build_byte_level_tokenizer, build_wrapper, run_probe, run_task

HARMONY_TOKENS = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>"]
ANALYSIS = "<|channel|>analysis<|message|>Not tin.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"


@pytest.mark.parametrize("special_tokens", [(), ("<think>", "</think>")], ids=["text", "special"])
@pytest.mark.parametrize(
    ("prompt", "reasoning"),
    [
        ("Fe?", "<think>\nNot tin.\n</think>\n\n"),
        ("Fe?", "\n\n\n\n\n<think>Not tin.</think> "),
        ("Fe?", "<think>Tin.</think>\n<think>No.</think>\n"),
        ("Fe?", "[THINK]Not tin.[/THINK]"),
        ("Fe?\n<think>\n", "Not tin.\nSo.\n</think>\n\n"),
        ("Fe?\nA: <think>\nFirst,", " not tin.\nSo.\n</think>\n\n"),
        ("Fe? Reason in <think> tags", ""),
        ("Sn?\n<think>a</think>Tin\nFe?", ""),
    ],
)
def test_stop_strings_and_grading_apply_after_the_block(prompt, reasoning, special_tokens):
    tokenizer = build_byte_level_tokenizer((), special_tokens)
    item = {"prompt": prompt, "expect": "iron"}
    (row,) = run_probe(item, f"{reasoning}Iron.\nMore", tokenizer, stop=["\n", "."]).items
    assert (row["completions"], row["pass_rate"], row["cut_off"]) == (["Iron"], 1, 0)
    assert row.get("reasoning", [""]) == [reasoning]


def test_a_block_that_the_token_limit_cuts_off_has_no_answer():
    item = {"prompt": "Fe?", "expect_keywords": "iron"}
    (row,) = run_probe(item, "<think>Iron, or is it tin?</think>Tin", max_new_tokens=16).items
    assert (row["completions"], row["pass_rate"], row["cut_off"]) == ([""], 0, 1)


def test_the_answer_keeps_the_indentation_of_its_first_line():
    (row,) = run_probe({"prompt": "def f():", "expect": "return"}, "<think>a</think>\n\n    return 1").items
    assert row["completions"] == ["    return 1"]


def test_generate_returns_the_block_with_the_answer():
    tokenizer = build_byte_level_tokenizer()
    lm = LanguageModel(MemorizingModel(tokenizer, ["Q<think>a.</think>b.c"]), tokenizer)
    assert lm.generate(["Q"], max_new_tokens=30, stop=".") == [["<think>a.</think>b"]]


@pytest.mark.parametrize(
    ("prompt", "text"), [("Q", "\n<think>a\nb</think>\n\nc\n"), ("Q\n<think>", "a\n</think>\nc\n")]
)
def test_a_row_finishes_at_the_first_stop_string_of_the_answer_and_no_earlier(prompt, text):
    wrapper = build_wrapper(build_byte_level_tokenizer())
    prompt_ids, ids = wrapper.encode([prompt, text])
    criteria = StoppingCriteria(wrapper, ["\n"])
    finished = [
        criteria.find_finished_rows(np.array([ids[:length]]), [prompt_ids])[0] for length in range(1, len(ids) + 1)
    ]
    assert finished == [False] * (len(ids) - 1) + [True]


@pytest.mark.parametrize("reasoning", [ANALYSIS + FINAL, FINAL])
@pytest.mark.parametrize("end_token", ["<|return|>", "<|end|>"])
def test_a_harmony_completion_is_its_final_channel(reasoning, end_token):
    tokenizer = build_byte_level_tokenizer((), HARMONY_TOKENS)
    item = {"prompt": "<|start|>user<|message|>Fe?<|end|><|start|>assistant", "expect": "iron"}
    (row,) = run_probe(item, f"{reasoning}Iron{end_token}More", tokenizer).items
    assert (row["completions"], row["reasoning"], row["cut_off"]) == (["Iron"], [reasoning], 0)


def test_the_channel_end_token_ends_a_turn_outside_the_harmony_format():
    tokenizer = build_byte_level_tokenizer((), ["<|end|>"])
    assert run_probe({"prompt": "Fe?", "expect": "a"}, "Iron<|end|>More", tokenizer).items[0]["completions"] == ["Iron"]


@pytest.mark.parametrize(
    ("special_tokens", "system", "expected"),
    [((), None, False), (("<think>", "</think>"), None, True), ((), "Use <think> tags.", True)],
)
def test_the_fingerprint_changes_only_where_reasoning_can_be_expected(special_tokens, system, expected):
    task = Probes([{"prompt": "Fe?", "expect": "iron"}], system=system)
    fingerprint = run_task(task, build_byte_level_tokenizer((), special_tokens), []).fingerprint
    assert ("reasoning_blocks" in fingerprint) == expected
