"""Decides whether a resume continues a run or forks it, and copies the run's results to the output directory.

An attempt is one period of training, from a start or a resume until the process ends. A resume forks if continuing
would overwrite or archive results that belong to weights which still exist.
"""

import os
import secrets
import shutil
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from evalcallbacks.errors import SetupError
from evalcallbacks.schema import Row
from evalcallbacks.store.run_store import ARCHIVE_DIRECTORY, ATTEMPTS_FILE, RunStore
from evalcallbacks.store.serialization import read_document, write_document
from evalcallbacks.utils.console import log_and_suppress_errors, print_message
from evalcallbacks.utils.io import replace_atomically

LOCK_FILE = ".lock"


class RunAttempt:
    """Selects and locks the run directory of one attempt. It exists only on rank 0.

    Args:
        parent_directory: The `evaluations` directory that receives the results.
        saved: The state from the checkpoint; empty for a new run.
        step: The step at which this attempt starts.
        checkpoint_path: Used to locate a run directory that was moved together with the checkpoint.
        owner: The attempt of another callback in the same Trainer, whose decision this one follows.
    """

    def __init__(
        self,
        parent_directory: Path,
        saved: Mapping[str, Any],
        step: int,
        checkpoint_path: str | Path | None = None,
        owner: RunAttempt | None = None,
    ) -> None:
        self.id: str = owner.id if owner else str(time.time_ns())
        self.run_id: str = saved.get("run_id") or generate_run_id()
        self._step = step
        self._locks: dict[Path, BaseFileLock] = {}
        self._source = _find_source(parent_directory, saved, checkpoint_path) if saved.get("run_id") else None
        self._saved_attempt_id = saved.get("attempt")
        if owner is not None:
            self.run_id = owner.run_id
        elif self._source is not None and (reason := self._get_fork_reason(self._source, parent_directory)):
            self.run_id = generate_run_id()
            self.close()
            print_message(f"Forking run {saved['run_id']} at step {step:,} as run {self.run_id}: {reason}.")
        self._parent_run_id = saved.get("run_id") if saved.get("run_id") != self.run_id else None
        self.directory = parent_directory / self.run_id
        self._is_open = False

    def open(self) -> None:
        """Create the run directory, with the results up to the start step and none after it."""
        store = RunStore(self.directory)
        try:
            if self._source is not None and not self.directory.exists():
                self._copy_history(self._source)
            self.directory.mkdir(parents=True, exist_ok=True)
            self._try_lock(self.directory)
            attempts = _read_attempts(self.directory)
            if all(attempt["id"] != self.id for attempt in attempts):
                _write_attempts(self.directory, [*attempts, {"id": self.id, "start_step": self._step}])
            store.archive_results_after(self._step, self.id)
            if self._parent_run_id is not None:
                store.update_run_metadata({"forked_from": {"run_id": self._parent_run_id, "step": self._step}})
        except OSError as error:
            message = f"{self.directory}: results cannot be stored here ({error}). Set dirpath to a writable directory."
            raise SetupError(message) from error
        self._is_open = True

    def record_step(self, key: str, step: int) -> None:
        """Store this attempt's `checkpoint_step` (of its latest checkpoint) or `end_step` (it completed the run)."""
        if self._is_open:
            with log_and_suppress_errors(f"{self.directory / ATTEMPTS_FILE} could not be updated"):
                attempts = _read_attempts(self.directory)
                attempts = [row | {key: step} if row["id"] == self.id else row for row in attempts]
                _write_attempts(self.directory, attempts)

    def close(self) -> None:
        """Release the directory locks."""
        while self._locks:
            with suppress(OSError):
                self._locks.popitem()[1].release()

    def _get_fork_reason(self, source: Path, parent_directory: Path) -> str | None:
        target = parent_directory / self.run_id
        if target.exists() and not target.samefile(source):
            return f"{target} contains another copy of it"
        if not os.access(source, os.W_OK):
            return f"{source} is read-only"
        if not self._try_lock(source):
            return "another process is training it"
        saving_attempts, later_attempts = self._split_attempts(source)
        for attempt in saving_attempts + later_attempts:
            if attempt.get("end_step", -1) > self._step:
                return f"it was completed at step {attempt['end_step']:,}"
        for attempt in later_attempts:
            if attempt["start_step"] < self._step or attempt.get("checkpoint_step", -1) > self._step:
                return f"it was already resumed from step {attempt['start_step']:,}"
        return None

    def _split_attempts(self, source: Path) -> tuple[list[Row], list[Row]]:
        """Return the attempt that saved the checkpoint (if it is listed), and those that started after it."""
        attempts = _read_attempts(source)
        ids = [attempt["id"] for attempt in attempts]
        if self._saved_attempt_id not in ids:
            return [], attempts
        index = ids.index(self._saved_attempt_id)
        return [attempts[index]], attempts[index + 1 :]

    def _copy_history(self, source: Path) -> None:
        with replace_atomically(self.directory, is_locked=True) as copy:
            ignored = shutil.ignore_patterns(LOCK_FILE, ".*.partial")
            shutil.copytree(source, copy, ignore=ignored, copy_function=_copy_if_present)
            copy.chmod(copy.stat().st_mode | 0o700)
            for path in copy.rglob("*"):  # The source may be read-only.
                path.chmod(path.stat().st_mode | 0o600)
            if self._parent_run_id is None:
                _write_attempts(copy, _read_attempts(copy))
            else:
                self._remove_other_branches(copy, source)
        if self._parent_run_id is None:
            with suppress(OSError):  # Later resumes from the same checkpoint must see this attempt.
                relative_path = os.path.relpath(self.directory.resolve(), source.resolve())
                _write_attempts(source, _read_attempts(source), continued_in=relative_path)

    def _remove_other_branches(self, copy: Path, source: Path) -> None:
        """Reduce a fork's `copy` to the results of the weights that led to the checkpoint."""
        store = RunStore(copy)
        for attempt in reversed(self._split_attempts(source)[1]):
            store.archive_results_after(attempt["start_step"])
            store.restore_archive(attempt["start_step"], attempt["id"])
        store.archive_results_after(self._step)
        shutil.rmtree(copy / ARCHIVE_DIRECTORY, ignore_errors=True)
        (copy / "gate.json").unlink(missing_ok=True)
        _write_attempts(copy, [])

    def _try_lock(self, directory: Path) -> bool:
        """Return False if another attempt holds the lock. The OS releases it when a process is killed."""
        path = directory.resolve() / LOCK_FILE
        if path not in self._locks:
            lock = FileLock(path, blocking=False, thread_local=False)
            try:
                lock.acquire()
            except Timeout:
                return False
            except OSError, NotImplementedError:  # Some network file systems have no locks.
                return True
            self._locks[path] = lock
        return True


def _find_source(parent_directory: Path, saved: Mapping[str, Any], checkpoint_path: str | Path | None) -> Path | None:
    """Return the directory with the latest results of the checkpoint's run."""
    target = parent_directory / saved["run_id"]
    candidates = [target] if any(row["id"] == saved.get("attempt") for row in _read_attempts(target)) else []
    if saved.get("folder"):
        # After a move, some suffix of the saved path lies below an ancestor of the checkpoint or of the target.
        parts = Path(saved["folder"]).parts
        roots = [root for path in (checkpoint_path, target) if path for root in Path(path).absolute().parents]
        candidates.append(Path(saved["folder"]))
        candidates += [root.joinpath(*parts[index:]) for root in roots for index in range(1, len(parts))]
    source = next((path for path in [*candidates, target] if path.is_dir()), None)
    visited = set()
    while source is not None and source not in visited:
        visited.add(source)
        source = RunStore(source).get_successor() or source
    return source


def _read_attempts(directory: Path) -> list[Row]:
    if (directory / ATTEMPTS_FILE).is_file():
        return list(read_document(directory / ATTEMPTS_FILE)["attempts"])
    # Version 0.1 lists no attempts. Its results show whether the run was completed.
    store = RunStore(directory)
    if not (steps := [step for _, step in store.get_result_files()]):
        return []
    metadata = store.read_run_metadata()
    is_complete = metadata.get("stop_reason") or metadata.get("last_step") == max(steps)
    return [{"id": None, "start_step": 0} | ({"end_step": max(steps)} if is_complete else {})]


def _write_attempts(directory: Path, attempts: list[Row], continued_in: str | None = None) -> None:
    write_document(directory / ATTEMPTS_FILE, {"attempts": attempts, "continued_in": continued_in})


def _copy_if_present(source: str, target: str) -> None:
    with suppress(FileNotFoundError):  # A run that is still training removes its temporary files.
        shutil.copy2(source, target)


def generate_run_id() -> str:
    """Return an id that sorts by time. It uses no seeded generator, so runs with the same seed get different ids."""
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
