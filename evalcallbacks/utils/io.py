"""Atomic writes, a file cache, digests, and suspension of garbage collection during bulk reads."""

import gc
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock


@contextmanager
def replace_atomically(path: Path, *, is_locked: bool = False) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and rename it to `path` if the block succeeds.

    If the caller holds a lock (`is_locked`), the name is fixed, so that a killed process's leftover is reclaimed.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.partial" if is_locked else f".{path.name}.{os.getpid()}.partial")
    _remove_path(temporary_path)
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        _remove_path(temporary_path)


def _remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    """Write `content` to `path`. A reader sees the old file or the new one, even if the process is killed."""
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def get_or_build_file(path: Path, build: Callable[[Path], object]) -> Path:
    """Return `path`. If it does not exist, exactly one process creates it by calling `build(temporary_path)`."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock")):
            if not path.exists():
                with replace_atomically(path, is_locked=True) as temporary_path:
                    build(temporary_path)
    return path


@contextmanager
def suspend_garbage_collection() -> Iterator[None]:
    """Disable the cycle collector, whose repeated scans can double the time to load many rows."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def compute_digest(data: Any) -> str:
    """Return a 16-digit hexadecimal hash of JSON-like `data` that is stable across processes."""
    return hashlib.sha256(json.dumps(data, sort_keys=True, default=str).encode()).hexdigest()[:16]
