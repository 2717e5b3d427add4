"""The layout of a run directory, `<root>/<name>/version_<n>`."""

import itertools
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from evalcallbacks.data.documents import read_documents
from evalcallbacks.errors import SetupError
from evalcallbacks.tinylm.checkpoints import find_checkpoints
from evalcallbacks.utils.io import write_atomically


class RunDirectory:
    """The directory that holds one run's config, held-out split, checkpoints and results."""

    def __init__(self, path: Path, is_new: bool = False) -> None:
        self.path = path
        self.is_new = is_new
        self.config_path = path / "config.yaml"
        self.checkpoint_directory = path / "checkpoints"
        self._held_out_path = path / "held_out.json"

    @classmethod
    def create_next_version(cls, parent: Path) -> Self:
        """Create the next version under `parent`. `mkdir` is atomic, so concurrent runs get different versions."""
        suffixes = (path.name.removeprefix("version_") for path in parent.glob("version_*"))
        versions = itertools.count(max(map(int, filter(str.isdecimal, suffixes)), default=-1) + 1)
        parent.mkdir(parents=True, exist_ok=True)
        while True:
            with suppress(FileExistsError):
                (path := parent / f"version_{next(versions)}").mkdir()
                return cls(path, is_new=True)

    @classmethod
    def from_checkpoint(cls, checkpoint: Path) -> Self | None:
        """Return the run that contains `checkpoint`, or None if the file is not in a run directory."""
        run = cls(checkpoint.resolve().parent.parent)
        return run if run.config_path.is_file() and run._held_out_path.is_file() else None

    @classmethod
    def find_latest(cls, parent: Path) -> Self | None:
        """Return the version under `parent` with the most recently written checkpoint, if any."""
        files = parent.glob("version_*/checkpoints/*.ckpt")
        newest = max(files, key=lambda file: file.stat().st_mtime_ns, default=None)
        return cls(newest.parent.parent) if newest else None

    def __str__(self) -> str:
        return str(self.path.relative_to(Path.cwd()) if self.path.is_relative_to(Path.cwd()) else self.path)

    @contextmanager
    def remove_on_setup_error(self) -> Iterator[None]:
        """Remove a new run directory if a `SetupError` is raised before the first step."""
        try:
            yield
        except SetupError:
            if self.is_new and not self.config_path.exists():
                shutil.rmtree(self.path, ignore_errors=True)
            raise

    def read_held_out_sections(self) -> list[str]:
        """Read the held-out sections that the run evaluated."""
        return list(read_documents(self._held_out_path))

    def save_inputs(self, config_yaml: str, held_out_sections: list[str]) -> None:
        """Write the files required to resume the run or to re-evaluate its checkpoints."""
        write_atomically(self._held_out_path, json.dumps(held_out_sections, indent=0).encode())
        write_atomically(self.config_path, config_yaml.encode())

    def can_resume_in_place(self, step: int, held_out_sections: list[str]) -> bool:
        """Return whether `step` is the latest checkpoint and the split is unchanged, so that nothing is overwritten."""
        return (
            step == max(find_checkpoints(self.checkpoint_directory))
            and held_out_sections == self.read_held_out_sections()
        )
