"""`CodeCheck`: runs a completion against its item's tests, in a sandbox."""

import ast
import json
import math
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from evalcallbacks.data.fields import CaseInsensitiveRow, is_blank, to_python_value
from evalcallbacks.errors import SetupError, format_value, validate_int
from evalcallbacks.schema import Row
from evalcallbacks.tasks.prompts import get_prompt_text

WORKER_SCRIPT = Path(__file__).with_name("worker.py")
#: The entire environment of a generated program, except HOME and TMPDIR.
ENVIRONMENT = {
    "PATH": os.defpath,
    "PYTHONHASHSEED": "0",
    "PYTHONUTF8": "1",
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
}
#: Part of the fingerprint. Increase it with any change that can alter a completion's outcome.
GRADING_VERSION = 2
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom, ast.Assign)


class CodeCheck:
    """A `check` that runs each completion against its item's `test`. A test that defines `check` needs `entry_point`.

    Args:
        timeout: The CPU time limit for one completion and its tests, in seconds.
        memory_mb: The address space limit per completion, in MiB.
        output_mb: The size limit for its output and for each file that it writes, in MiB.
        workers: The number of parallel worker processes. Defaults to half the CPU cores, from 2 to 8.
        sandbox: If False, generated code can write to any of your files and use the network.
    """

    #: Stop strings that end a base model's function body. Do not use them for chat models, which repeat the signature.
    STOP = ("\nclass ", "\ndef ", "\n#", "\nif ", "\nprint", "\n```")
    background = True

    def __init__(
        self,
        *,
        timeout: float = 3.0,
        memory_mb: int = 1024,
        output_mb: int = 8,
        workers: int | None = None,
        sandbox: bool = True,
    ) -> None:
        if sys.platform != "linux":
            raise SetupError("CodeCheck requires Linux. On other systems, pass a custom `check` function.")
        if not (isinstance(timeout, int | float) and 0 < timeout < math.inf):
            raise SetupError(f"CodeCheck: timeout must be a finite number of seconds > 0, got {timeout!r}.")
        if not isinstance(sandbox, bool):
            raise SetupError(f"CodeCheck: sandbox must be True or False, got {sandbox!r}.")
        self.sandbox = sandbox
        self.timeout = float(timeout)
        self.memory_mb = memory_mb
        self.output_mb = output_mb
        self.workers = min(max(len(os.sched_getaffinity(0)) // 2, 2), 8) if workers is None else workers
        for name, minimum in (("memory_mb", 64), ("output_mb", 1), ("workers", 1)):
            validate_int(f"CodeCheck: {name}", getattr(self, name), minimum)
        # Fail now, not after the first evaluation, if the interpreter cannot run under these limits.
        if (outcome := self.outcomes([({"prompt": "", "test": "assert True"}, "")])[0]) != "passed":
            raise SetupError(f"CodeCheck: an empty program failed ({outcome}). Increase timeout or memory_mb.")

    def __call__(self, item: Row, completion: str) -> bool:
        return self.many([(item, completion)])[0]

    def many(self, samples: Sequence[tuple[Row, str]]) -> list[bool]:
        """Return whether each (item, completion) pair of `samples` passes its tests."""
        return [outcome == "passed" for outcome in self.outcomes(samples)]

    def outcomes(self, samples: Sequence[tuple[Row, str]]) -> list[str]:
        """Return "passed", "timed out" or the error for each (item, completion) of `samples`. Duplicates run once."""
        limits = {"timeout": self.timeout, "memory": self.memory_mb << 20, "output": self.output_mb << 20}
        jobs = [
            json.dumps(
                {"prompt": get_prompt_text(item), "completion": completion, "tests": _build_tests(item), **limits}
            )
            for item, completion in samples
        ]
        outcomes: dict[str, str] = {}
        while pending := [job for job in dict.fromkeys(jobs) if job not in outcomes]:
            shards = [pending[index :: self.workers] for index in range(min(self.workers, len(pending)))]
            with ExitStack() as stack:
                workers = [stack.enter_context(_start_worker(shard, self.sandbox)) for shard in shards]
                for shard, worker_outcomes in zip(shards, workers, strict=True):
                    outcomes |= zip(shard, worker_outcomes, strict=False)
        return [outcomes[job] for job in jobs]

    def validate(self, item: Row) -> None:
        """Raise `SetupError` if the tests of `item` would pass for every completion, or for none."""
        tests = _build_tests(item)
        try:
            statements = ast.parse(tests).body
        except (SyntaxError, ValueError) as error:
            raise SetupError(f'"test" is not valid Python: {error}.') from None
        if all(map(_is_definition, statements)):
            raise SetupError(
                '"test" contains only definitions, so any completion would pass. Write `assert` lines, or define '
                '`check(candidate)` and name the function to test in "entry_point".'
            )
        if "unittest.main(" in tests:
            raise SetupError('"test" calls unittest.main, whose result is not detected. Write `assert` lines.')

    def fingerprint(self) -> dict[str, Any]:
        """Return the settings that affect outcomes. The class name is also part of a task's fingerprint."""
        limits = {"timeout": self.timeout, "memory_mb": self.memory_mb, "output_mb": self.output_mb}
        return limits | {"sandbox": self.sandbox, "version": GRADING_VERSION}


def _build_tests(item: Row) -> str:
    test = _get_field(item, "test")
    entry_point = _get_field(item, "entry_point")
    lines = [test] if isinstance(test, str) else test
    if is_blank(test) or not isinstance(lines, list | tuple) or not all(isinstance(line, str) for line in lines):
        raise SetupError(f'"test" must be Python code or a list of lines. The item has {format_value(list(item))}.')
    tests = "\n".join(lines)
    if is_blank(entry_point) or not re.search(r"^def check\(", tests, re.MULTILINE):
        return tests
    return f"{tests}\ncheck({str(entry_point).strip()})"


def _get_field(item: Row, name: str) -> Any:
    try:
        return to_python_value(CaseInsensitiveRow(item)[name])
    except KeyError:
        return None


def _is_definition(statement: ast.stmt) -> bool:
    is_docstring = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return is_docstring or isinstance(statement, _DEFINITIONS)


@contextmanager
def _start_worker(jobs: list[str], sandbox: bool) -> Iterator[Iterator[str]]:
    """Start a worker on `jobs` and yield a lazy iterator of their outcomes. Exiting early stops the worker."""
    # Both files are anonymous, so generated code cannot delete them.
    with (
        tempfile.TemporaryDirectory(prefix="evalcallbacks-code-", ignore_cleanup_errors=True) as directory,
        tempfile.TemporaryFile() as jobs_file,
        tempfile.TemporaryFile() as output_file,
    ):
        jobs_file.write("\n".join(jobs).encode())
        jobs_file.seek(0)
        arguments = [str(jobs_file.fileno()), directory, *([] if sandbox else ["--no-sandbox"])]
        process = subprocess.Popen(
            [sys.executable, "-s", "-P", "-B", WORKER_SCRIPT, *arguments],
            stdin=subprocess.PIPE,
            stdout=output_file,
            stderr=subprocess.STDOUT,
            pass_fds=[jobs_file.fileno()],
            cwd=directory,
            env=ENVIRONMENT,
            start_new_session=True,
        )
        try:
            yield _read_outcomes(process, output_file)
        finally:
            process.communicate(None if process.poll() is not None else b"stop")


def _read_outcomes(process: subprocess.Popen[bytes], output_file: IO[bytes]) -> Iterator[str]:
    status = process.wait()
    output_file.seek(0)
    lines = output_file.read().decode(errors="replace").splitlines()
    # Generated code can kill the worker with a signal. Any other failure is an error, not a failed completion.
    if status > 0 or '"ready"' not in lines:
        raise SetupError(f"CodeCheck could not run {sys.executable} (status {status}): {' '.join(lines[-1:])}")
    yield from map(json.loads, lines[lines.index('"ready"') + 1 :])  # Python may print warnings as it starts.
    yield f"ended its parent with signal {-status}"
