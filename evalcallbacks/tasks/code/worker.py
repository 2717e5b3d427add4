"""The script that `CodeCheck` starts: runs each program in a forked child, and cleans up after it.

    python worker.py JOBS_DESCRIPTOR DIRECTORY [--no-sandbox]

Each line of the open file JOBS_DESCRIPTOR is a JSON job with a completion, prompt, tests and limits. Each output line
is an outcome. The script exits on data or EOF on stdin, so it never outlives its parent. It imports only the stdlib.
"""

import contextlib
import ctypes
import json
import os
import random
import resource
import runpy
import select
import signal
import sys
import tempfile
import types
from pathlib import Path
from typing import Any, NoReturn

#: The wall-clock limit as a multiple of the CPU limit, so that correct programs pass on a loaded machine.
WALL_TIMEOUT_FACTOR = 4
_CONFINED = b"confined"
PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36


class JobRunner:
    """Runs jobs sequentially, each in a forked child with its own scratch directory."""

    def __init__(self, jobs_descriptor: int, directory: Path, *, use_sandbox: bool) -> None:
        self._jobs_descriptor = jobs_descriptor
        self._directory = directory
        self._libc = ctypes.CDLL(None)
        self._extract_program = _load_sibling("extraction.py")["extract_program"]
        try:
            self._sandbox = _load_sibling("sandbox.py")["Sandbox"]() if use_sandbox else None
        except OSError as error:
            _exit_with_sandbox_error(str(error))

    def run_jobs(self) -> None:
        """Print "ready", then the outcome of each job."""
        # Adopt orphaned descendants, including those that start a new session.
        self._libc.prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        print(json.dumps("ready"), flush=True)
        with os.fdopen(self._jobs_descriptor) as lines:
            for job in map(json.loads, lines):
                # Without the sandbox, the previous program may have removed or locked the directory.
                self._directory.mkdir(exist_ok=True)
                self._directory.chmod(0o700)
                with tempfile.TemporaryDirectory(dir=self._directory, ignore_cleanup_errors=True) as scratch:
                    print(json.dumps(self._run_job(job, scratch)), flush=True)

    def _run_job(self, job: dict[str, Any], scratch: str) -> str:
        reader, writer = os.pipe()
        if (child := os.fork()) == 0:
            self._run_child(job, scratch, writer)
        os.close(writer)
        # Sent before the program starts, so no program can cause this error.
        if (status_message := os.read(reader, len(_CONFINED))) not in (_CONFINED, b""):
            _exit_with_sandbox_error((status_message + os.read(reader, 4096)).decode())
        ready, _, _ = select.select([reader, sys.stdin], [], [], WALL_TIMEOUT_FACTOR * job["timeout"])
        outcome = os.read(reader, 4096).decode(errors="replace") if reader in ready else ""
        os.close(reader)
        status = _kill_process_tree(child)
        if sys.stdin in ready:
            sys.exit()
        if not outcome and (not ready or status == -signal.SIGPROF):
            return "timed out"
        return outcome or f"ended with status {status} before its tests did"

    def _run_child(self, job: dict[str, Any], scratch: str, writer: int) -> NoReturn:
        """Report a pass only after the tests complete. An exit status never counts as a pass."""
        process_id = os.getpid()
        try:
            try:
                self._libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
                os.close(self._jobs_descriptor)
                _isolate_process(job, scratch)
                if self._sandbox is not None:
                    self._sandbox.enter(scratch)
                os.write(writer, _CONFINED)
                _run_program(self._extract_program(job["prompt"], job["completion"], job["tests"]), job["tests"])
                outcome = "passed"
            except BaseException as error:
                outcome = f"{type(error).__name__}: {error}"[:200].removesuffix(": ")
            if os.getpid() == process_id:
                os.write(writer, outcome.encode(errors="replace"))
        finally:
            os._exit(1)


def _load_sibling(file_name: str) -> dict[str, Any]:
    """Load a module by path, because this directory on `sys.path` would shadow the modules that a program imports."""
    return runpy.run_path(str(Path(__file__).with_name(file_name)))


def _exit_with_sandbox_error(message: str) -> NoReturn:
    sys.exit(
        f"the sandbox could not be set up ({message}). It requires Landlock (Linux 5.13 or later) and libseccomp 2.5. "
        "To run generated code with full access to your files and network, pass CodeCheck(sandbox=False)."
    )


def _isolate_process(job: dict[str, Any], scratch: str) -> None:
    os.setsid()
    os.chdir(scratch)
    os.environ.update(HOME=scratch, TMPDIR=scratch)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    # Redirect to a file, so that RLIMIT_FSIZE also limits the output.
    output = os.open(".output", os.O_WRONLY | os.O_CREAT)
    os.dup2(output, 1)
    os.dup2(output, 2)
    limits = {resource.RLIMIT_AS: job["memory"], resource.RLIMIT_FSIZE: job["output"], resource.RLIMIT_CORE: 0}
    for kind, limit in limits.items():
        inherited = resource.getrlimit(kind)[1]
        limit = limit if inherited == resource.RLIM_INFINITY else min(limit, inherited)
        resource.setrlimit(kind, (limit, limit))
    signal.setitimer(signal.ITIMER_PROF, job["timeout"])
    random.seed(0)  # Some tests generate random inputs.


def _run_program(source: str, tests: str) -> None:
    """Compile the tests separately, so that they cannot become part of an unterminated string or block."""
    module = sys.modules["program"] = types.ModuleType("program")
    exec(compile(source, "program.py", "exec", dont_inherit=True), vars(module))
    # A guard on `__main__` skips the program's demo, but not the tests.
    sys.modules["__main__"] = module
    module.__name__ = "__main__"
    exec(compile(tests, "tests.py", "exec", dont_inherit=True), vars(module))
    sys.stdout.flush()


def _kill_process_tree(child: int) -> int:
    """Kill the child and all its descendants, and return its exit status."""
    os.kill(child, signal.SIGKILL)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    with contextlib.suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                _kill_children()
    return status


def _kill_children() -> None:
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # A process may exit during the scan.
            if int((process / "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                os.kill(int(process.name), signal.SIGKILL)


if __name__ == "__main__":
    JobRunner(int(sys.argv[1]), Path(sys.argv[2]), use_sandbox="--no-sandbox" not in sys.argv[3:]).run_jobs()
