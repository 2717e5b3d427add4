"""Pairwise comparison, in both orders, with the completions of an earlier step or another run."""

import math
from collections.abc import Sequence
from pathlib import Path

from evalcallbacks.errors import SetupError
from evalcallbacks.schema import Row
from evalcallbacks.store.jsonl_log import JsonlLog
from evalcallbacks.tasks.judge.diagnostics import Diagnostic, check_position_bias, check_win_length_bias
from evalcallbacks.tasks.judge.prompt import Question
from evalcallbacks.utils.io import compute_digest

COMPLETIONS_FILE = "judged_completions.jsonl"
#: The score of the completion in the first position, by `winner`.
FIRST_POSITION_SCORES = {"first": 1.0, "tie": 0.5, "second": 0.0}


class BaselineCompletions:
    """Stores a run's completions and selects `baseline` by `against`, among evaluations with the same prompts."""

    def __init__(self, directory: Path | None, prompts_digest: str, against: int | str | Path | None) -> None:
        self._prompts_digest = prompts_digest
        self._against = against
        self._log = JsonlLog(directory and directory / COMPLETIONS_FILE)
        self.baseline: Row | None = None
        if isinstance(against, str | Path):
            # The other run may train further, so the baseline is pinned for resumes. The file name is fixed.
            file_name = f"opponent-{compute_digest([Path(against).as_posix(), prompts_digest])}.jsonl"
            pinned_log = JsonlLog(directory and directory / file_name)
            self.baseline = next(iter(pinned_log.read_new()), None)
            if self.baseline is None:
                self.baseline = _load_last_evaluation(Path(against), prompts_digest, self._log.path)
                pinned_log.append(self.baseline)
        for evaluation in self._log.read_new():
            self._update_baseline(evaluation)

    def add_evaluation(self, step: int, completions: list[str]) -> None:
        """Store the completions of `step`, which may become the baseline."""
        evaluation = {"step": step, "prompts": self._prompts_digest, "completions": completions}
        self._update_baseline(evaluation)
        if self._log.path:
            self._log.append(evaluation)

    def _update_baseline(self, evaluation: Row) -> None:
        """Select the first evaluation at or after step `against`. A resume from an earlier step resets it."""
        if isinstance(self._against, int) and evaluation["prompts"] == self._prompts_digest:
            # Outside a run every evaluation has step 0, and the first remains the baseline.
            if self.baseline and self._log.path and evaluation["step"] <= self.baseline["step"]:
                self.baseline = None
            if not self.baseline and evaluation["step"] >= self._against:
                self.baseline = evaluation


class PairwiseComparison:
    """Compares one evaluation with its baseline. Identical completions tie without a request."""

    def __init__(self, questions: Sequence[Question], baselines: Sequence[str]) -> None:
        self._pairs = [(question.completions[0], text) for question, text in zip(questions, baselines, strict=True)]
        self._differing_indices = [index for index, pair in enumerate(self._pairs) if pair[0] != pair[1]]
        self.questions = [
            Question(questions[index].rubric, questions[index].prompt, ordered_pair)
            for index in self._differing_indices
            for ordered_pair in (self._pairs[index], self._pairs[index][::-1])
        ]

    def compute_wins(self, answers: Sequence[Row]) -> tuple[list[float], list[Diagnostic]]:
        """Return each item's mean win score over both orders (NaN if one is missing), and the bias diagnostics."""
        scores = [FIRST_POSITION_SCORES.get(answer.get("winner", ""), math.nan) for answer in answers]
        score_pairs = list(zip(scores[::2], scores[1::2], strict=True))
        wins = [0.5] * len(self._pairs)
        for index, (candidate_score, baseline_score) in zip(self._differing_indices, score_pairs, strict=True):
            wins[index] = (candidate_score + 1 - baseline_score) / 2
        length_differences = [len(candidate) - len(baseline) for candidate, baseline in self._pairs]
        return wins, [check_position_bias(score_pairs), check_win_length_bias(wins, length_differences)]


def _load_last_evaluation(run: Path, prompts_digest: str, excluded_path: Path | None) -> Row:
    if not run.is_dir():
        raise SetupError(f"Judge: `against` must be a step or the directory of another run, got {run}.")
    candidates = {}
    for path in sorted(run.rglob(COMPLETIONS_FILE)):
        evaluations = [row for row in JsonlLog(path).read_new() if row["prompts"] == prompts_digest]
        if evaluations and not (excluded_path and excluded_path.resolve() == path.resolve()):
            candidates[path.parent] = max(reversed(evaluations), key=lambda evaluation: evaluation["step"])
    if not candidates:
        raise SetupError(f"Judge: no other run in {run} had a judge with these prompts, so `against` has no baseline.")
    if len({tuple(evaluation["completions"]) for evaluation in candidates.values()}) > 1:
        listing = "".join(f"\n  {directory}" for directory in candidates)
        raise SetupError(f"Judge: {run} contains several sets of completions. Pass one of these as `against`:{listing}")
    return next(iter(candidates.values()))
