"""Output shared by `check` and `make`: the item file and the search progress line."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import Progress, TextColumn, TimeElapsedColumn

from evalcallbacks.errors import SetupError
from evalcallbacks.schema import Row
from evalcallbacks.utils.io import write_atomically


def validate_output_path(path: Path, overwrite: bool, inputs: Iterable[Path | None]) -> None:
    """Reject a `path` that is not .jsonl, is one of `inputs` or inside one, or exists without `overwrite`."""
    if path.suffix.lower() != ".jsonl":
        raise SetupError(f"{path}: items are written as JSON Lines. Use a file name that ends in .jsonl.")
    for source in filter(None, inputs):
        if path.resolve().is_relative_to(source.resolve()):
            raise SetupError(f"{path} would change the input {source}. Use a different output path.")
    if path.exists() and not overwrite:
        raise SetupError(f"{path} exists. Use a different output path, or pass --overwrite.")


def write_items(path: Path, items: Iterable[Row]) -> None:
    """Write `items` to `path` as JSON Lines, atomically."""
    lines = "".join(json.dumps(item, ensure_ascii=False, default=str) + "\n" for item in items)
    write_atomically(path, lines.encode(errors="backslashreplace"))


@contextmanager
def show_search_progress() -> Iterator[Callable[[int], None]]:
    """Show a progress line if stderr is a terminal. Yields the callback that advances it by a character count."""
    stderr = Console(stderr=True)
    columns = TextColumn("Searched {task.completed:,.1f} million characters"), TimeElapsedColumn()
    with Progress(*columns, console=stderr, transient=True, disable=not stderr.is_terminal) as progress:
        task_id = progress.add_task("", total=None)
        yield lambda character_count: progress.advance(task_id, character_count / 1e6)
