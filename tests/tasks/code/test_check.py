import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from evalcallbacks import CodeCheck, PassAtK, Probes, SetupError
from tests.support.scripted_model import ScriptedModel, run_and_grade

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CodeCheck needs Linux")

ADD = {
    "prompt": 'import math\n\ndef add(a, b):\n    """The sum."""\n',
    "test": "def check(candidate):\n    assert candidate(1, 2) == 3\n",
    "entry_point": "add",
}
CORRECT_BODY = "    return a + b\n"
#: A line to insert before the correct body, and the start of the expected outcome.
FAILING_LINES = {
    "    return None\n": "AssertionError",
    "    exit(0)\n": "SystemExit: 0",
    "    import os; os._exit(0)\n": "ended with status 0",
    "    print('passed', flush=True); import sys; sys.exit()\n": "SystemExit",
    "    while True: pass\n": "timed out",
    "    import time; time.sleep(30)\n": "timed out",
    "    hog = bytearray(400 << 20)\n": "MemoryError",
    "    for _ in range(3): print('x' * (1 << 20))\n": "OSError",
    "    open('big', 'w').write('x' * (3 << 20))\n": "OSError",
    "    input()\n": "EOFError",
    "    '''\n": "SyntaxError",
    "    \0\n": "",
    "    import os; os.kill(os.getpid(), 11)\n": "ended with status -11",
}


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """The parent of the check's temporary directories. No test may leave a file or a process in it."""
    directory = tmp_path / "scratch"
    directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    yield directory
    assert find_processes_in(directory) == []
    assert list(directory.iterdir()) == []


def find_processes_in(directory):
    process_ids = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # A process may exit during the scan.
            if (process / "cwd").readlink().is_relative_to(directory):
                process_ids.append(process.name)
    return process_ids


def wait_until(condition):
    return any(condition() or time.sleep(0.05) for _ in range(600))


@pytest.fixture
def check(scratch):
    return CodeCheck(timeout=0.4, memory_mb=128, output_mb=1, workers=3)


def test_a_program_that_exceeds_a_limit_or_exits_early_fails_with_that_outcome(check):
    outcomes = check.outcomes([(ADD, line + CORRECT_BODY) for line in [*FAILING_LINES, ""]])
    expected = list(FAILING_LINES.values())
    assert [outcome[: len(prefix)] for outcome, prefix in zip(outcomes, expected, strict=False)] == expected
    assert [outcome == "passed" for outcome in outcomes] == [False] * len(FAILING_LINES) + [True]


@pytest.mark.parametrize("session", [False, True])
@pytest.mark.parametrize(("body", "expected"), [(CORRECT_BODY, True), ("    while True: pass", False)])
def test_child_processes_are_killed_with_the_program(check, scratch, session, body, expected):
    spawn = f"    import subprocess; subprocess.Popen(['sleep', '20'], start_new_session={session})\n"
    assert check(ADD, spawn + body) is expected
    assert find_processes_in(scratch) == []


def test_a_program_is_isolated_from_the_parent_and_the_previous_program(monkeypatch):
    monkeypatch.setenv("DUMMY_SETTING", "of the parent")
    test = (
        "import builtins, os, sys\n"
        "assert 'DUMMY_SETTING' not in os.environ and os.environ['HOME'] == os.getcwd()\n"
        "assert os.listdir() == ['.output'] and not hasattr(builtins, 'leak') and 'evalcallbacks' not in sys.modules\n"
        "open('leak', 'w').close(); builtins.leak = True"
    )
    samples = [({"prompt": "", "test": test}, f"x = {n}") for n in range(2)]
    assert CodeCheck(workers=1).outcomes(samples) == ["passed", "passed"]


@pytest.mark.parametrize("sandbox", [True, False])
def test_a_program_that_kills_its_worker_does_not_affect_other_programs(sandbox):
    samples = [
        (ADD, CORRECT_BODY),
        (ADD, "    import os; os.kill(os.getppid(), 9)\n    while True: pass"),
        (ADD, CORRECT_BODY + "\n"),
    ]
    assert CodeCheck(workers=1, sandbox=sandbox).many(samples) == [True, False, True]


def test_completions_run_in_parallel(tmp_path):
    barrier_program = "import os, time\nopen({0!r}, 'w').close()\nwhile not os.path.exists({1!r}): time.sleep(0.01)"
    paths = [str(tmp_path / name) for name in "ab"]
    samples = [
        ({"prompt": "", "test": "assert True"}, barrier_program.format(*order)) for order in (paths, paths[::-1])
    ]
    assert CodeCheck(workers=2, sandbox=False).many(samples) == [True, True]


def test_programs_are_extracted_from_chat_replies_and_for_prose_prompts(check):
    function_source = "def add(a, b):\n    return math.floor(a + b)\n"
    prose = {"prompt": "Write add(a, b), please.", "Test": ["assert add(1, 2) == 3", "assert add(0, 0) == 0"]}
    chat = {"messages": [{"role": "user", "content": prose["prompt"]}], "test": "assert add(1, 2) == 3"}
    samples = [
        (ADD, f"Here it is:\n```python\n{function_source}```\nUse it so:\n```python\nadd(1)\n```"),
        (ADD, CORRECT_BODY + "\nif __name__ == '__main__':\n    input()\n"),
        (prose, " import math\n" + function_source),
        (chat, f"```\nimport math\n{function_source}"),
        (prose, "def add(a, b): return 3"),
        (chat | {"test": "if __name__ == '__main__':\n    assert add(1, 2) == 3"}, "def add(a, b): return 0"),
    ]
    assert check.many(samples) == [True, True, True, True, False, False]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"test": None}, '"test" must be Python code'),
        ({"test": "assert ("}, "is not valid Python"),
        ({"entry_point": ""}, "only definitions"),
        ({"test": "def test_add():\n    assert add(1, 2) == 3"}, "only definitions"),
        ({"test": "import unittest\nunittest.main()"}, "unittest.main"),
    ],
)
def test_invalid_tests_are_rejected_with_their_row_number(check, change, message):
    with pytest.raises(SetupError, match=f"row 2: .*{message}"):
        Probes([ADD, ADD | change], check=check)


def test_an_interpreter_that_cannot_start_raises(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/bin/false")
    with pytest.raises(SetupError, match="could not run"):
        CodeCheck()


def test_pass_at_k_with_a_code_check_is_a_picklable_background_task(check):
    task = pickle.loads(pickle.dumps(PassAtK([ADD], k=2, samples=4, check=check)))
    (row,) = run_and_grade(
        task, ScriptedModel(complete=lambda _, sample: CORRECT_BODY if sample == 2 else "    return 0")
    )
    assert (row["passed"], row["pass_rate"], task.background) == ([False, False, True, False], 0.5, True)
    assert task.fingerprint() != PassAtK([ADD], k=2, samples=4, check=CodeCheck(timeout=9)).fingerprint()


@pytest.mark.slow
@pytest.mark.parametrize("signal", [2, 9])
def test_no_program_outlives_an_interrupted_or_killed_run(tmp_path, signal):
    directory = tmp_path / "other"
    directory.mkdir()
    script = (
        "from evalcallbacks import CodeCheck\n"
        "CodeCheck(timeout=60)({'prompt': '', 'test': 'assert 1'}, 'import time; open(\"up\", \"w\"); time.sleep(50)')"
    )
    with subprocess.Popen([sys.executable, "-c", script], env=os.environ | {"TMPDIR": str(directory)}) as process:
        assert wait_until(lambda: any(directory.glob("*/*/up")))
        assert len(find_processes_in(directory)) == 2
        process.send_signal(signal)
    assert wait_until(lambda: not find_processes_in(directory))


@pytest.mark.external
def test_all_humaneval_solutions_pass_and_no_empty_body_or_exit_does(data_dir):
    check = CodeCheck()
    items = Probes(data_dir / "benchmarks/HumanEval.jsonl.gz", check=check).items
    assert check.outcomes([(item, item["canonical_solution"]) for item in items]) == ["passed"] * 164
    assert not any(check.many([(item, body) for item in items for body in ("", "    pass", "    exit(0)")]))
