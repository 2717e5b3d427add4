"""`CodeCheck` grades the final program of a reply, and only that one."""

import sys

import pytest

from evalcallbacks import CodeCheck, Probes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CodeCheck needs Linux")

TEST = {"test": "def check(candidate):\n    assert candidate(1, 2) == 3", "entry_point": "add"}
CODE_ITEM = {"prompt": 'import math\n\ndef add(a, b):\n    """The sum."""\n', **TEST}
PROSE_ITEM = {"prompt": "Write add(a, b), please.", "test": "result = add(1, 2)\nassert result == 3"}
#: `FINAL` is a placeholder for the operator of the final answer, and `DRAFT` for that of any other version.
FINAL = "def add(a, b):\n    result = a FINAL b\n    return result\n"
DRAFT = FINAL.replace("FINAL", "DRAFT")


def wrap_in_fence(code, language="python", marker="```"):
    return f"{marker}{language}\n{code}{marker}\n"


def indent_lines(text, width):
    return "".join(" " * width + line for line in text.splitlines(keepends=True))


USAGE = wrap_in_fence("from solution import add\nresult = add(int(input()), 2)\nprint(result)\n")
REPLIES = {
    "shell_block_first": wrap_in_fence("pip install numpy\n", "bash") + "Then:\n" + wrap_in_fence(FINAL),
    "untagged_output_first": "Expected:\n" + wrap_in_fence("3\n", "") + "Code:\n" + wrap_in_fence(FINAL, ""),
    "usage_first": "Call it like this:\n" + USAGE + wrap_in_fence(FINAL),
    "usage_last": wrap_in_fence(FINAL) + "It's used like this:\n" + USAGE + wrap_in_fence(">>> add(1, 2)\n3\n"),
    "draft_first": wrap_in_fence("import missing_package\n" + DRAFT) + "Wait, that's wrong.\n" + wrap_in_fence(FINAL),
    "broken_draft_first": wrap_in_fence("def add(a, b)\n    return\n") + wrap_in_fence(FINAL),
    "unfenced_draft_first": f"{DRAFT}\nNo, use this one:\n{wrap_in_fence(FINAL)}",
    "long_reasoning": "sum = a plus b, or so.\nx = 1\nLet me check that again.\n" * 100 + wrap_in_fence(FINAL),
    "unfenced_final": f"{wrap_in_fence(DRAFT)}No, use this one:\n\n{FINAL}",
    "draft_in_reasoning": f"<think>\n{wrap_in_fence(DRAFT)}Or ```python\n</think>\n{wrap_in_fence(FINAL)}",
    "stub_last": wrap_in_fence(FINAL)
    + wrap_in_fence('def add(a, b):\n    """The signature."""\n    ...\n')
    + wrap_in_fence("def add(a, b):\n"),
    "truncated_last": wrap_in_fence(FINAL) + "Alternatively:\n```python\ndef add(a, b):\n    return sum([a,",
    "other_language_last": wrap_in_fence(FINAL) + wrap_in_fence(DRAFT, "cython"),
    "unfenced_in_prose": f"Sure! Here's the code:\n\n{FINAL}\nThis is correct\n\nIt adds them, doesn't it?",
    "markdown_indented": f"Here's the code:\n\n{indent_lines(FINAL, 4)}\nThat's all.",
    "fence_in_list": "1. Define it:\n" + indent_lines(wrap_in_fence(FINAL), 4) + "2. Run it.",
    "tilde_fence": "Code:\n" + wrap_in_fence(FINAL, "Python3", "~~~"),
    "fence_attributes": wrap_in_fence(FINAL, 'python title="add.py"', "````"),
    "fences_on_text_lines": f"Here: ```py\n{FINAL.rstrip()}``` Done.",
    "crlf": ("Code:\n" + wrap_in_fence(FINAL) + "Done.").replace("\n", "\r\n"),
    "fence_in_docstring": wrap_in_fence(
        'def add(a, b):\n    """\n    ```\n    add(1, 2)\n    ```\n    """\n    return a FINAL b\n'
    ),
    "prefilled_fence": f"{FINAL}```\nUse it like this:\n{USAGE}",
    "future_import": wrap_in_fence("from __future__ import annotations\n" + FINAL),
    "assigned_lambda": wrap_in_fence("add = lambda a, b: a FINAL b\n") + USAGE,
    "dependencies_in_other_blocks": wrap_in_fence("import functools\nSCALE = 1\nprint(undefined)\n")
    + wrap_in_fence("def add(a, b):\n    return SCALE * combine(a, b)\n")
    + wrap_in_fence("@functools.cache\ndef combine(a, b):\n    return a FINAL b\n")
    + wrap_in_fence("SCALE = 7\n"),
    "revised_helper": wrap_in_fence(
        "def combine(a, b):\n    return a DRAFT b\ndef add(a, b):\n    return combine(a, b)\n"
    )
    + "Correction:\n"
    + wrap_in_fence("def combine(a, b):\n    return a FINAL b\n"),
}
CONTINUATIONS = {
    "prose_after_body": "    return math.floor(a FINAL b)\n\nThat's the sum.",
    "fence_after_body": f"    return a FINAL b\n```\nUsage:\n{USAGE}",
    "truncated_after_body": "    return a FINAL b\n\ndef other(values):\n    return sum(",
    "fenced_body": "Complete it with:\n" + wrap_in_fence("    return math.floor(a FINAL b)\n") + USAGE,
    "body_then_correction": f"    return a DRAFT b\n\nThat's wrong.\n{wrap_in_fence(FINAL)}",
}
CASES = {
    **{f"{name}-code": (CODE_ITEM, reply) for name, reply in (REPLIES | CONTINUATIONS).items()},
    **{f"{name}-prose": (PROSE_ITEM, reply) for name, reply in REPLIES.items()},
    "prompt_without_body": (
        {"prompt": "import math\ndef add(a, b):\n", **TEST},
        wrap_in_fence("def add(a, b):\n    return math.floor(a FINAL b)\n"),
    ),
    "import_in_chat_prompt": (
        {"messages": [{"role": "user", "content": "Complete this:\n" + wrap_in_fence(CODE_ITEM["prompt"])}], **TEST},
        wrap_in_fence("def add(a, b):\n    return math.floor(a FINAL b)\n"),
    ),
}


@pytest.fixture(scope="module")
def check():
    return CodeCheck(workers=1)


@pytest.mark.parametrize("name", CASES)
def test_only_the_final_program_is_graded(check, name):
    item, reply = CASES[name]
    correct = reply.replace("FINAL", "+").replace("DRAFT", "-")
    incorrect = reply.replace("FINAL", "-").replace("DRAFT", "+")
    assert check.outcomes([(item, correct), (item, incorrect)]) == ["passed", "AssertionError"]


def test_final_block_with_a_syntax_error_fails_despite_a_correct_draft(check):
    reply = wrap_in_fence(DRAFT.replace("DRAFT", "+")) + wrap_in_fence(FINAL.replace("FINAL", "+* /"))
    assert check.outcomes([(PROSE_ITEM, reply)])[0].startswith("SyntaxError")


def test_reply_without_a_program_fails(check):
    replies = [
        "I can't help with that.",
        wrap_in_fence("print(3)\n"),
        "(" * 10_000,
        f"<think>{FINAL.replace('FINAL', '+')}",
    ]
    assert not any(check.many([(item, reply) for item in (CODE_ITEM, PROSE_ITEM) for reply in replies]))


@pytest.mark.external
def test_all_humaneval_solutions_pass_after_a_draft_and_before_an_example(check, data_dir):
    items = Probes(data_dir / "benchmarks/HumanEval.jsonl.gz", check=check).items
    replies = [
        wrap_in_fence("pip install pytest\n", "bash")
        + wrap_in_fence(item["prompt"] + "    return None\n")
        + "That's incomplete. The final version:\n"
        + wrap_in_fence(item["prompt"] + item["canonical_solution"].rstrip() + "\n")
        + wrap_in_fence(f"print({item['entry_point']}(input()))\n")
        for item in items
    ]
    assert check.outcomes(list(zip(items, replies, strict=True))) == ["passed"] * 164
