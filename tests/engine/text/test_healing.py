import gzip
import json
import os
import re
from pathlib import Path

import pytest
import torch

from evalcallbacks import CodeCheck, LanguageModel, PassAtK, Probes, evaluate
from evalcallbacks.engine.requests import GenerationRequest
from tests.support.text_fixtures import (
    INDENT_MERGES,
    MemorizingModel,
    add_chat_template,
    build_byte_level_tokenizer,
    run_probe,
    run_task,
)

TOKENIZER = build_byte_level_tokenizer(INDENT_MERGES)


def build_items(*prompts):
    return [{"prompt": prompt, "expect": "x"} for prompt in prompts]


def get_completions(result):
    return [text for row in result.items for text in row["completions"]]


@pytest.mark.parametrize("program", ["def f():\n    return 1", "def f():\n\n  return 1", "def f():\n\t\treturn 1"])
def test_the_program_is_intact_wherever_the_prompt_ends_in_its_whitespace(program):
    prompts = [program[:length] for length in range(len("def f():"), program.index("return") + 1)]
    completions = get_completions(run_task(Probes(build_items(*prompts)), TOKENIZER, [program]))
    assert [prompt + text for prompt, text in zip(prompts, completions, strict=True)] == [program] * len(prompts)


def test_a_token_that_joins_punctuation_and_whitespace_is_healed():
    merges = [(":", "Ċ"), (":Ċ", "Ġ"), (":ĊĠ", "Ġ")]
    tokenizer = build_byte_level_tokenizer(merges, split_pattern=r":\s*")
    assert get_completions(run_probe(*build_items("if x:\n"), "  y", tokenizer)) == ["  y"]


@pytest.mark.parametrize(
    ("prompt", "completion", "stop", "expected"),
    [
        ("def f():\n", "    a = 1\n    b = 2", "\n", "    a = 1"),
        ("import os\n", "def f(): pass\ndef g(): pass", "\ndef ", "def f(): pass"),
        ("Title\n\n", "One.\n\nTwo.", "\n\n", "One."),
        ("It is ", "a cat", " ", "a"),
    ],
)
def test_a_stop_string_does_not_match_the_prompts_own_whitespace(prompt, completion, stop, expected):
    (row,) = run_probe(*build_items(prompt), completion, TOKENIZER, stop=stop).items
    assert (row["completions"], row["cut_off"]) == ([expected], 0)


def test_the_regenerated_line_break_does_not_count_against_max_new_tokens():
    assert get_completions(run_probe(*build_items("Answer:\n"), "BC", TOKENIZER, max_new_tokens=1)) == ["B"]


def test_fewer_blank_lines_than_the_prompt_has_are_accepted():
    task = Probes(build_items("def f():\n\n\n\n\n"), stop="\n")
    assert get_completions(run_task(task, TOKENIZER, ["def f():\n a\n b"])) == [" a"]


@pytest.mark.parametrize("whitespace", ["\n", "\n\n", "\n    "])
def test_no_sample_ignores_the_prompts_whitespace(whitespace):
    task = PassAtK(build_items(f"Q:{whitespace}"), samples=16, temperature=1.0)
    result = run_task(task, TOKENIZER, ["Q: same line", f"Q:{whitespace}next line"])
    assert get_completions(result) == ["next line"] * 16


def test_a_chat_prompt_that_ends_in_a_line_break_is_not_healed():
    tokenizer = add_chat_template(build_byte_level_tokenizer(INDENT_MERGES), "{{ messages[0].content }}\nbot\n{{ '' }}")
    task = Probes(build_items("Hi"), chat=True)
    result = run_task(task, tokenizer, ["Hi\nbot\nHello"])
    assert (task.get_requests()[0].prompts, get_completions(result)) == (("Hi\nbot\n",), ["Hello"])
    assert "token_healing" not in result.fingerprint


def test_only_a_prompt_that_ends_inside_a_token_changes_the_fingerprint():
    def is_healed(prompt, tokenizer):
        return "token_healing" in run_probe(*build_items(prompt), "x", tokenizer).fingerprint

    llama3_style = build_byte_level_tokenizer([("?", "Ċ"), ("?Ċ", "Ċ")], split_pattern=r"\?\n*")
    assert is_healed("Why?\n", TOKENIZER)
    assert not is_healed("Why? ", TOKENIZER)
    assert not is_healed("Why?\n", build_byte_level_tokenizer())
    assert not is_healed("Why?\n", llama3_style)


def test_get_requests_lists_what_run_generates(monkeypatch):
    task = Probes(build_items("a:\n", "b:", "c:\n\n"), stop=".")
    lm = LanguageModel(MemorizingModel(TOKENIZER, ["a:\n  x", "b: y", "c:\n\nz"]), TOKENIZER, way="plain")
    generate_details = lm.generate_details
    requests = []

    def record_request(**arguments):
        requests.append(GenerationRequest(**arguments))
        return generate_details(**arguments)

    monkeypatch.setattr(lm, "generate_details", record_request)
    assert [row["completions"] for row in task.run(lm)] == [["  x"], [" y"], ["z"]]
    assert requests == task.get_requests()


@pytest.mark.external
def test_humaneval_completions_equal_those_of_transformers_on_prompts_cut_at_a_token_boundary():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    if "EVALCALLBACKS_DATA" not in os.environ:
        pytest.skip("EVALCALLBACKS_DATA is not set.")
    with gzip.open(Path(os.environ["EVALCALLBACKS_DATA"], "benchmarks", "HumanEval.jsonl.gz")) as file:
        rows = list(map(json.loads, file))
    items = [rows[index] for index in (23, 45, 53)]
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M")
    model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M", dtype=torch.float32).eval()
    task = Probes(items, max_new_tokens=15, stop=CodeCheck.STOP, check=lambda item, text: "return" in text)
    for item, row in zip(items, evaluate(model, tokenizer, [task])["probes"].items, strict=True):
        (ids,) = model.generate(**tokenizer(item["prompt"].rstrip(), return_tensors="pt"), max_new_tokens=16)
        text = tokenizer.decode(ids, skip_special_tokens=True).removeprefix(item["prompt"])
        assert row["completions"] == [re.split("|".join(CodeCheck.STOP), text)[0]]
        assert row["pass_rate"] == 1
