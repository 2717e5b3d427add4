"""`evalcallbacks make`: generates a multiple-choice benchmark from held-out text."""

from pathlib import Path

from evalcallbacks.audit.item_generation import make_items
from evalcallbacks.cli.item_files import show_search_progress, validate_output_path, write_items
from evalcallbacks.cli.main import run_command
from evalcallbacks.data.readers.rows import get_file_stem
from evalcallbacks.reports.terminal import console
from evalcallbacks.utils.text import escape_control_characters


def main(argv: list[str]) -> int:
    """Run the command and return its exit status."""
    return run_command("make", make, argv, example="evalcallbacks make held_out.txt --train corpus.txt")


def make(
    text: Path,
    *,
    out: Path | None = None,
    train: Path | None = None,
    count: int = 500,
    choices: int = 4,
    context_bytes: int = 160,
    seed: int = 0,
    overwrite: bool = False,
) -> None:
    """Generate multiple-choice items from held-out text: the true ending among distractors of similar length.

    Args:
        text: The held-out text: a text file, a JSON Lines file, or a directory of them.
        out: The output file. Defaults to NAME_endings.jsonl in the current directory.
        train: The training text. Passages that occur in it are excluded.
        count: The maximum number of items.
        choices: The number of endings per item.
        context_bytes: The maximum context size, in UTF-8 bytes.
        seed: The random seed for sampling and grouping.
        overwrite: Replace the output file if it exists.
    """
    out = out or Path(f"{get_file_stem(text.resolve())}_endings.jsonl")
    validate_output_path(out, overwrite, [text, train])
    with show_search_progress() as progress:
        items = make_items(
            text, count=count, choices=choices, context_bytes=context_bytes, train=train, seed=seed, progress=progress
        )
    write_items(out, items)
    shortfall = f" The text is too short for --count {count}." if len(items) <= count - choices else ""
    summary = f"Wrote {len(items):,} items to {out}. Chance is {1 / choices:.3f}.{shortfall}"
    usage = f"In a Trainer: BenchmarkCallback(tokenizer, [MultipleChoice({str(out)!r})])"
    console.print("\n".join(map(escape_control_characters, [summary, usage])), soft_wrap=True)
