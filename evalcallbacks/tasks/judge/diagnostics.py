"""Diagnostics of the judge: missing grades, position bias, length bias, self-preference and drift."""

import math
import re
import statistics
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from evalcallbacks.schema import Estimate, Row
from evalcallbacks.stats.correlation import (
    estimate_length_adjusted_win_rate,
    estimate_spearman,
    has_mean_shift,
    is_correlated,
)
from evalcallbacks.store.jsonl_log import JsonlLog
from evalcallbacks.tasks.judge.prompt import Question, Rubric

MAX_MISSING_FRACTION = 0.2
#: Smaller effects are not reported, even if they are statistically significant.
MIN_POSITION_BIAS = 0.05
MIN_LENGTH_CORRELATION = 0.3
MIN_DRIFT = 0.25
DRIFT_SAMPLE_COUNT = 25
#: Samples with a lower mean grade are noise text, which a changed judge would still grade 0.
MIN_DRIFT_SAMPLE_GRADE = 1.0
MODEL_FAMILIES = {
    "claude": ("claude", "anthropic", "haiku", "sonnet", "opus"),
    "gpt": ("gpt", "chatgpt", "openai", "o"),
    "gemini": ("gemini", "gemma", "google"),
    "llama": ("llama", "meta"),
    "mistral": ("mistral", "mixtral", "ministral", "mistralai"),
    "qwen": ("qwen", "qwq", "alibaba"),
}


class Diagnostic(NamedTuple):
    """Values for a result's `details`, whose keys are stored and logged, and an optional warning."""

    details: Row
    warning: str | None = None


def check_missing_grades(answers: Sequence[Row], max_dollars: float) -> Diagnostic:
    """Count the failed requests by cause."""
    causes = Counter(answer["missing"] for answer in answers if "missing" in answer)
    details = {"missing": causes.total(), "missing_causes": dict(causes)}
    if not causes:
        return Diagnostic(details)
    summary = ", ".join(f"{count:,} {cause.replace('_', ' ')}" for cause, count in causes.most_common())
    warning = f"{causes.total():,} of {len(answers):,} grades are missing ({summary}) and excluded"
    warning += f"; a metric with more than {MAX_MISSING_FRACTION:.0%} missing is not measured."
    if "spending_cap" in causes:
        warning += f" Increase max_dollars (${max_dollars:g}) to continue grading."
    if messages := Counter(filter(None, (answer.get("config_error") or answer.get("detail") for answer in answers))):
        warning += f" Most frequent error: {messages.most_common(1)[0][0]}"
    return Diagnostic(details, warning)


def check_position_bias(first_position_scores: Sequence[tuple[float, float]]) -> Diagnostic:
    """Test the scores of the first position in both orders of each pair. Without bias, the two sum to 1."""
    totals = np.array([sum(scores) for scores in first_position_scores], dtype=float)
    totals = totals[np.isfinite(totals)]
    flip_rate = float(np.mean(totals != 1)) if len(totals) else math.nan
    first_win_rate = float(totals.mean() / 2) if len(totals) else math.nan
    warning = (
        f"Position bias: the judge prefers the {'first' if first_win_rate > 0.5 else 'second'} completion, and the "
        f"order changed {flip_rate:.0%} of its answers. Averaging both orders cancels this, but shrinks the win rate "
        "toward 0.5."
    )
    is_biased = has_mean_shift(totals / 2 - 0.5, min_effect=MIN_POSITION_BIAS)
    return Diagnostic({"order_changed": flip_rate, "first_place_wins": first_win_rate}, warning if is_biased else None)


def check_grade_length_bias(scores: Sequence[float], lengths: Sequence[int]) -> Diagnostic:
    """Test whether the overall grades correlate with completion length."""
    rho = estimate_spearman(scores, lengths)
    warning = (
        f"Length: {'longer' if rho.value > 0 else 'shorter'} completions get higher grades (Spearman {rho.value:.2f}). "
        "To distinguish bias from quality, compare with human ratings from `evalcallbacks rate`."
    )
    details = {"mean_length": float(np.mean(lengths)), **_flatten_estimate("length_correlation", rho)}
    return Diagnostic(details, warning if is_correlated(scores, lengths, min_effect=MIN_LENGTH_CORRELATION) else None)


def check_win_length_bias(wins: Sequence[float], length_differences: Sequence[int]) -> Diagnostic:
    """Test whether pairwise wins correlate with the length difference, and estimate the length-adjusted win rate."""
    is_measured = np.isnan(wins).mean() <= MAX_MISSING_FRACTION
    adjusted = estimate_length_adjusted_win_rate(wins if is_measured else [], length_differences if is_measured else [])
    direction = "longer" if estimate_spearman(wins, length_differences).value > 0 else "shorter"
    warning = (
        f"Length: the {direction} completion tends to win. At equal length the win rate would be "
        f"{adjusted.value:.2f} ({adjusted.low:.2f} to {adjusted.high:.2f})."
    )
    is_biased = is_measured and is_correlated(wins, length_differences, min_effect=MIN_LENGTH_CORRELATION)
    return Diagnostic(_flatten_estimate("length_adjusted_win_rate", adjusted), warning if is_biased else None)


def _flatten_estimate(name: str, estimate: Estimate) -> Row:
    return {name: estimate.value, f"{name}_low": estimate.low, f"{name}_high": estimate.high}


def check_self_preference(model: str, data_written_by: Sequence[str]) -> Diagnostic:
    """Warn if the judge is in the model family that generated the training data."""
    if (family := get_model_family(model)) not in map(get_model_family, data_written_by):
        return Diagnostic({})
    warning = f"Self-preference: the judge ({model}) is in the model family that generated the training data"
    return Diagnostic({"same_family": family}, f"{warning}, and may prefer its own style. Confirm with another family.")


def get_model_family(name: str) -> str:
    """Return the family of a vendor or model name. An unknown model's family is the first word of its name.

    >>> [get_model_family(name) for name in ("Anthropic", "us.anthropic.claude-haiku-4-5", "o3-mini", "allenai/OLMo-2")]
    ['claude', 'claude', 'gpt', 'olmo']
    """
    words: list[str] = re.findall(r"[^\W\d_]+", name.lower().rpartition("/")[2]) or [name]
    matches = (family for family, aliases in MODEL_FAMILIES.items() if words[0] in aliases or family in words)
    return next(matches, words[0])


class DriftMonitor:
    """Detects a change in the judge by regrading fixed samples of the run's own completions, which suit any rubric.

    The samples are replaced after each evaluation until there are enough and they reach `MIN_DRIFT_SAMPLE_GRADE`.
    """

    def __init__(self, path: Path | None, rubric: Rubric) -> None:
        self._rubric = rubric
        self._log = JsonlLog(path)
        self._reference: Row = [{"samples": []}, *self._log.read_new()][-1]

    def get_questions(self) -> list[Question]:
        """Return the requests that regrade the fixed samples."""
        return [Question(self._rubric, prompt, (completion,)) for prompt, completion, _ in self._reference["samples"]]

    def check_drift(self, step: int, regraded: Sequence[Row], graded: Sequence[tuple[Question, Row]]) -> Diagnostic:
        """Compare `regraded`, the answers to `get_questions()`, with their original grades. `graded` is this step's."""
        graded = [(question, answer) for question, answer in graded if "missing" not in answer]
        models = sorted({answer["model"] for answer in [*regraded, *(pair[1] for pair in graded)] if "model" in answer})
        old_grades = [grade for _, _, grade in self._reference["samples"]]
        pairs = zip(old_grades, regraded, strict=True)
        changes = [self._compute_mean_grade(answer) - grade for grade, answer in pairs if "missing" not in answer]
        drift = statistics.fmean(changes) if changes else math.nan
        warnings = []
        if has_drifted := has_mean_shift(changes, min_effect=MIN_DRIFT):
            warnings.append(
                f"Drift: the judge now grades {len(changes)} fixed samples {abs(drift):.2f} "
                f"{'higher' if drift > 0 else 'lower'} than at step {self._reference['step']:,}."
            )
        old_models = self._reference.get("models", models)
        if not set(models) <= set(old_models):
            warnings.append(f"Drift: the responding model changed from {', '.join(old_models)} to {', '.join(models)}.")
        has_too_few = len(old_grades) < min(DRIFT_SAMPLE_COUNT, len(graded))
        if graded and not has_drifted and (has_too_few or statistics.fmean(old_grades) < MIN_DRIFT_SAMPLE_GRADE):
            self._store_samples(step, graded, old_models)
        return Diagnostic({"drift": drift, "answered_by": models}, " ".join(warnings) or None)

    def _store_samples(self, step: int, graded: Sequence[tuple[Question, Row]], models: list[str]) -> None:
        # Select by index: samples selected by grade would regress to the mean, which looks like drift.
        selected = graded[:: max(len(graded) // DRIFT_SAMPLE_COUNT, 1)][:DRIFT_SAMPLE_COUNT]
        samples = [(item.prompt, item.completions[0], self._compute_mean_grade(answer)) for item, answer in selected]
        self._reference = {"step": step, "models": models, "samples": samples}
        self._log.append(self._reference)

    def _compute_mean_grade(self, answer: Row) -> float:
        """Average over all axes, which is less noisy than the overall grade alone."""
        return statistics.fmean(answer[name] for name in self._rubric if name in answer)
