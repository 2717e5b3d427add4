"""`evalcallbacks rate`: collects human grades for completions, and reports their agreement with the judge."""

import contextlib
import math
import re
from collections.abc import Sequence
from pathlib import Path

from rich.text import Text

from evalcallbacks.audit.rating_sheet import read_sheet, write_sheet
from evalcallbacks.audit.ratings import (
    DEFAULT_SAMPLE_COUNT,
    MIN_CORRELATION,
    MIN_RATED_SAMPLES,
    Grades,
    Ratings,
    Sample,
    open_ratings,
    parse_grade,
)
from evalcallbacks.cli.main import run_command
from evalcallbacks.errors import InvalidRowError, SetupError, validate_int
from evalcallbacks.reports.store import open_run
from evalcallbacks.reports.terminal import build_table, console
from evalcallbacks.schema import Estimate
from evalcallbacks.store.run_store import serialize_estimates
from evalcallbacks.store.serialization import to_strict_json
from evalcallbacks.tasks.judge.prompt import SCALE, Rubric
from evalcallbacks.utils.text import escape_control_characters

CONCLUSIONS = {
    "pass": f"is above {MIN_CORRELATION}",
    "fail": f"is below {MIN_CORRELATION}: do not rely on this judge",
    "undecided": f"has an interval that contains {MIN_CORRELATION}: rate more completions with a larger --samples",
    "not measured": f"requires {MIN_RATED_SAMPLES} samples with both human and judge grades, and nonzero variance",
}


def main(argv: list[str]) -> int:
    """Run the command and return its exit status."""
    return run_command("rate", rate, argv, example="evalcallbacks rate lightning_logs/version_0 --sheet ratings.xlsx")


def rate(
    run: str,
    *,
    sheet: str | None = None,
    samples: int = DEFAULT_SAMPLE_COUNT,
    steps: list[str] | None = None,
    task: str | None = None,
    rater: str | None = None,
    json: bool = False,
) -> None:
    """Grade completions blind on the judge's rubric, and report the agreement between your grades and the judge's.

    Args:
        run: The log directory of the run.
        sheet: An .xlsx or .csv file for the grades. It is written if it does not exist, and imported if it does.
        samples: The number of completions to rate.
        steps: The steps to sample from, as in --steps 4000 8000. Defaults to the last step.
        task: The task whose completions are rated. Defaults to the judge.
        rater: Your name, if there are several raters. Their grades are averaged.
        json: Print the current agreement as JSON, without prompting for grades.
    """
    validate_int("--samples", samples, 1)
    ratings = open_ratings(open_run(run), task)
    if not all(step.isdecimal() for step in steps or ()):
        raise SetupError("--steps must be integers separated by spaces, as in --steps 4000 8000.")
    selected = ratings.select_samples(samples, [int(step) for step in steps or ()])
    if sheet is None:
        if not json:
            _rate_interactively(ratings, selected, rater)
    elif (path := Path(sheet)).exists():  # The source strings are stored in ratings.jsonl and must not change.
        ratings.save_grades(rater, read_sheet(path, ratings.rubric, ratings.samples), f"the sheet {path.stem}")
    else:
        write_sheet(path, selected, ratings.rubric, ratings.get_grades(rater))
        if not json:
            _print_rubric(ratings.rubric)
            console.print(escape_control_characters(f"Wrote {len(selected)} samples to {sheet}. Fill it in and rerun."))
            return
    (_print_json if json else _print_agreement)(ratings)


def _print_rubric(rubric: Rubric) -> None:
    console.print(build_table(["axis", "meaning"], rubric.items()), SCALE, sep="\n")


def _rate_interactively(ratings: Ratings, samples: Sequence[Sample], rater: str | None) -> None:
    rated = ratings.get_grades(rater)
    pending = [sample for sample in samples if sample.id not in rated]
    if pending:
        _print_rubric(ratings.rubric)
        console.print("Type the grades in that order, or s to skip, b to go back, q to quit. Each entry is saved.")
    index = 0
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while index < len(pending):
            sample = pending[index]
            console.rule(f"{len(samples) - len(pending) + index + 1} of {len(samples)}")
            console.print(Text(escape_control_characters(sample.prompt, keep_lines=True), "dim"))
            console.print(Text(escape_control_characters(sample.completion, keep_lines=True), "bold"))
            if (answer := _prompt_for_grades(ratings.rubric)) == "q":
                return
            if not isinstance(answer, str):
                ratings.save_grades(rater, {sample.id: answer}, "the terminal")
            index = max(index - 1, 0) if answer == "b" else index + 1


def _prompt_for_grades(rubric: Rubric) -> Grades | str:
    """Return one grade per axis, or the command "s", "b" or "q"."""
    while (text := input(f"{' '.join(rubric)}: ").strip().lower()) not in ("s", "b", "q"):
        values = list(text) if text.isdigit() and len(rubric) > 1 else re.split(r"[\s,;]+", text)
        try:
            if len(values) != len(rubric):
                raise InvalidRowError(f"Type {len(rubric)} grades, or s, b or q.")
            return dict(zip(rubric, map(parse_grade, values), strict=True))
        except InvalidRowError as error:
            console.print(str(error))
    return text


def _print_agreement(ratings: Ratings) -> None:
    agreements = {axis: ratings.compute_axis_agreement(axis) for axis in ratings.rubric}
    rows = []
    for axis, result in agreements.items():
        means = [f"{mean.value:.2f}".replace("nan", "-") for mean in (result.human, result.judge)]
        rows.append((axis, result.pair_count, *means, *map(_format_correlation, (result.pearson, result.spearman))))
    title = f"{ratings.task}: {len(ratings.compute_mean_grades('score'))} samples rated"
    console.print(build_table(["axis", "pairs", "human", "judge", "Pearson", "Spearman"], rows, title=title))
    human, judge = map(_format_correlation, ratings.compute_length_correlations())
    console.print(f"Spearman with length: human {human}, judge {judge}")
    console.print(f"On the overall score, r {CONCLUSIONS[agreements['score'].status]}.")


def _print_json(ratings: Ratings) -> None:
    axes = {}
    for axis in ratings.rubric:
        pair_count, human, judge, pearson, spearman, status = ratings.compute_axis_agreement(axis)
        estimates = serialize_estimates({"people": human, "judge": judge, "pearson": pearson, "spearman": spearman})
        axes[axis] = {"pairs": pair_count, **estimates, "status": status}
    human, judge = ratings.compute_length_correlations()
    correlations = serialize_estimates({"people": human, "judge": judge})
    document = {"task": ratings.task, "rated": len(ratings.compute_mean_grades("score")), "axes": axes}
    print(to_strict_json(document | {"length_correlation": correlations}, indent=True))


def _format_correlation(estimate: Estimate) -> str:
    return "-" if math.isnan(estimate.value) else "{:.2f} ({:.2f} to {:.2f})".format(*estimate)
