"""Grades a task's outputs on a worker thread, and keeps them on disk until their result is stored."""

import logging
import threading
from collections import deque
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from evalcallbacks.errors import SetupError, reraise_internal_error
from evalcallbacks.evaluation.result_builder import ResultBuilder
from evalcallbacks.schema import Result
from evalcallbacks.store.serialization import read_document, write_document
from evalcallbacks.utils.io import compute_digest

_log = logging.getLogger("evalcallbacks")


class BackgroundGrader:
    """The grading queue of one task. Call its methods only from the training thread."""

    def __init__(self, builder: ResultBuilder, work_directory: Path | None) -> None:
        self._builder = builder
        digest = compute_digest([builder.task.name, builder.fingerprint])
        self._directory = work_directory and work_directory / "ungraded" / digest
        #: The number of evaluations that are submitted but not yet collected.
        self.pending_count = 0
        self._submissions: deque[tuple[int, Any, float]] = deque()
        self._outcomes: SimpleQueue[tuple[int, Result | Exception, float]] = SimpleQueue()
        self._lock = threading.Lock()
        self._has_worker = False

    def submit(self, step: int, outputs: Any, seconds: float) -> None:
        """Save and enqueue `outputs`, which took `seconds` to compute."""
        if self._directory is not None:
            try:
                write_document(self._directory / f"{step}.json", {"outputs": outputs, "seconds": seconds})
            except OSError as error:
                _log.error("%s: cannot save the outputs of step %d (%s).", self._builder.task.name, step, error)
        self._enqueue(step, outputs, seconds)

    def resume(self, step: int) -> None:
        """Enqueue the saved outputs up to `step`, and delete those of later steps."""
        paths = [] if self._directory is None else self._directory.glob("[0-9]*.json")
        for saved_step, path in sorted((int(path.stem), path) for path in paths):
            if saved_step > step:
                self.acknowledge(saved_step)
                continue
            try:
                saved = read_document(path)
                self._enqueue(saved_step, saved["outputs"], saved["seconds"])
            except SetupError as error:
                _log.error("%s", error)

    def collect(self, timeout: float) -> list[tuple[int, Result]]:
        """Return the finished `(step, result)` pairs in step order. Wait up to `timeout` seconds for the first."""
        results: list[tuple[int, Result]] = []
        with suppress(Empty):
            while self.pending_count:
                step, outcome, seconds = self._outcomes.get(block=timeout > 0 and not results, timeout=timeout)
                self.pending_count -= 1
                if isinstance(outcome, Exception):
                    reraise_internal_error(outcome)
                    outcome = self._builder.build_failed_result(outcome)
                results.append((step, replace(outcome, seconds=seconds)))
        return results

    def acknowledge(self, step: int) -> None:
        """Delete the saved outputs of `step`."""
        if self._directory is not None:
            (self._directory / f"{step}.json").unlink(missing_ok=True)

    def close(self) -> None:
        """Cancel the submissions whose grading has not started."""
        with self._lock:
            self._submissions.clear()
        self.pending_count = 0

    def _enqueue(self, step: int, outputs: Any, seconds: float) -> None:
        self.pending_count += 1
        with self._lock:
            self._submissions.append((step, outputs, seconds))
            if not self._has_worker:
                self._has_worker = True
                # A daemon thread, so that a hung grader cannot prevent the process from exiting.
                threading.Thread(target=self._run_worker, name=f"grade {self._builder.task.name}", daemon=True).start()

    def _run_worker(self) -> None:
        while True:
            with self._lock:
                if not self._submissions:
                    self._has_worker = False
                    return
                step, outputs, seconds = self._submissions.popleft()
            try:
                self._outcomes.put((step, self._builder.build_result(outputs), seconds))
            except Exception as error:
                self._outcomes.put((step, error, seconds))
