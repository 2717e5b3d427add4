"""The judge's validated configuration, and the per-run state that turns completions into graded rows."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from evalcallbacks.errors import SetupError, validate_int
from evalcallbacks.schema import Row
from evalcallbacks.tasks.base import Graded
from evalcallbacks.tasks.judge import diagnostics
from evalcallbacks.tasks.judge.budget import ASSUMED_PRICES, Prices, SpendTracker, get_list_prices
from evalcallbacks.tasks.judge.client import JudgeClient
from evalcallbacks.tasks.judge.graders import ClaudeGrader, FunctionGrader, estimate_usage
from evalcallbacks.tasks.judge.pairwise import BaselineCompletions, PairwiseComparison
from evalcallbacks.tasks.judge.prompt import Question, Rubric
from evalcallbacks.utils.io import compute_digest

MIN_DEFAULT_TIMEOUT_SECONDS = 120.0
TIMEOUT_SECONDS_PER_REQUEST = 2.0
#: The test request validates the configuration before the first training step.
TEST_COMPLETION = " That was all."
TEST_TIMEOUT_SECONDS = 15.0
CHARACTERS_PER_TOKEN = 4


@dataclass(frozen=True)
class JudgeConfig:
    """The arguments of `Judge` that concern grading. `Judge` documents each one."""

    name: str
    rubric: Rubric
    model: str
    grader: Callable[[Question], object] | None
    against: int | str | Path | None
    data_written_by: list[str]
    max_dollars: float
    prices: tuple[float, float] | None
    concurrency: int
    deadline: float | None
    background: bool
    cache_dir: str | Path | None
    base_url: str | None

    def __post_init__(self) -> None:
        validate_int(f"{self.name}: concurrency", self.concurrency, 1)
        if not isinstance(self.against, str | Path | None):
            validate_int(f"{self.name}: against", self.against, 0)
        if self.grader is not None and not callable(self.grader):
            raise SetupError(f"{self.name}: grader must be a function. To select a Claude model, use `model`.")
        if not (isinstance(self.max_dollars, int | float) and self.max_dollars >= 0):
            raise SetupError(f"{self.name}: max_dollars must be >= 0 (math.inf: no limit), got {self.max_dollars!r}.")
        if self.deadline is not None and not (isinstance(self.deadline, int | float) and 0 < self.deadline <= 1e6):
            raise SetupError(f"{self.name}: deadline must be a number of seconds in (0, 1e6], got {self.deadline!r}.")
        if self.base_url is not None and (self.grader or not re.fullmatch(r"https?://[^\s@]+", self.base_url)):
            raise SetupError(f"{self.name}: base_url must be an http(s) URL with no password, and excludes `grader`.")
        prices = (0, 0) if self.prices is None else self.prices
        is_pair = isinstance(prices, tuple | list) and len(prices) == 2
        if not (is_pair and all(isinstance(price, int | float) and 0 <= price < math.inf for price in prices)):
            raise SetupError(f"{self.name}: prices must be (input, output) dollars per million tokens, got {prices!r}.")


class GradingSession:
    """Grades the evaluations of one run. A resume restores its cache, spending and drift samples from `directory`."""

    def __init__(self, config: JudgeConfig, prompts: list[str], directory: Path | None) -> None:
        self.directory = directory
        self._config = config
        self._prompts = prompts
        self._baselines = BaselineCompletions(directory, compute_digest(prompts), config.against)
        # The file names are part of the stored format.
        drift_path = directory and directory / f"drift-{compute_digest([config.model, config.rubric])}.jsonl"
        self._drift_monitor = diagnostics.DriftMonitor(drift_path, config.rubric)
        self._known_prices = Prices(*config.prices) if config.prices else get_list_prices(config.model)
        function = config.grader
        prices = self._known_prices or (ASSUMED_PRICES if function is None else Prices(0, 0))
        self._spend = SpendTracker(directory and directory / "spending.jsonl", prices, config.max_dollars)
        model = config.model
        grader = ClaudeGrader(model, config.base_url) if function is None else FunctionGrader(function, model)
        concurrency = None if function and not config.background else config.concurrency
        cache_dir = directory if config.cache_dir is None else Path(config.cache_dir).expanduser()
        self._client = JudgeClient(grader, self._spend, cache_dir and cache_dir / "cache.jsonl", concurrency)

    def send_test_requests(self) -> list[str]:
        """Raise `SetupError` if a test request shows a configuration error. Return a warning for other failures."""
        config = self._config
        questions = [Question(config.rubric, self._prompts[0], (TEST_COMPLETION,))]
        if config.grader and config.against is not None:
            questions.append(Question(config.rubric, self._prompts[0], (TEST_COMPLETION, TEST_COMPLETION)))
        timeout = min(self._get_timeout(1), math.inf if config.grader else TEST_TIMEOUT_SECONDS)
        # A spend limit that is reached during a run must not prevent its resume.
        is_resumed = self._spend.input_tokens or self._spend.output_tokens
        answers = self._client.request_answers(questions, timeout, uncached_count=len(questions))
        failures = [answer for answer in answers if "missing" in answer]
        for failure in failures:
            if failure.get("config_error") or (failure["missing"] == "spend_limit" and not is_resumed):
                raise SetupError(f"{config.name}: {failure['config_error'] or failure['detail']}")
        causes = [failure.get("detail") or failure["missing"].replace("_", " ") for failure in failures[:1]]
        return [f"the test request returned no grade ({cause}). Grades are missing meanwhile." for cause in causes]

    def describe_cost(self, max_new_tokens: int, evaluation_count: int | None) -> list[str]:
        """Return log messages that estimate the cost of the run if every completion has `max_new_tokens` tokens."""
        config = self._config
        text = "x" * CHARACTERS_PER_TOKEN * max_new_tokens
        requests = [(text,), *([] if config.against is None else [(text, text)] * 2)]
        questions = [Question(config.rubric, prompt, texts) for texts in requests for prompt in self._prompts]
        questions += questions[: min(diagnostics.DRIFT_SAMPLE_COUNT, len(self._prompts))]
        if config.grader and not self._known_prices:
            return [f"up to {len(questions):,} calls of {config.model} per evaluation, free unless `prices` is set."]
        prices = self._spend.prices
        cost = sum(prices.compute_cost(estimate_usage(question)) for question in questions)
        remaining = max(config.max_dollars - self._spend.dollars, 0.0)
        count = evaluation_count or 1
        total = f", ${cost * count:.2f} for {count:,}" if count > 1 else ""
        budget = f"max_dollars={config.max_dollars:g}, with ${remaining:.2f} remaining"
        messages = [f"{config.model} will cost about ${cost:.2f} per evaluation{total} ({budget})."]
        if not self._known_prices:
            messages.append(f"its prices are unknown; assuming {prices[:2]} dollars per million tokens. Set `prices`.")
        if cost * count > remaining:
            messages.append(f"grading may stop after {int(remaining / cost):,} evaluations. Increase max_dollars.")
        return messages

    def grade(self, step: int, rows: Sequence[Row]) -> Graded:
        """Grade the first completion of each row, compare it with the baseline, and run the diagnostics."""
        config = self._config
        completions = [row["completions"][0] for row in rows]
        pairs = zip(self._prompts, completions, strict=True)
        grade_questions = [Question(config.rubric, prompt, (completion,)) for prompt, completion in pairs]
        self._baselines.add_evaluation(step, completions)
        baseline = self._baselines.baseline
        comparison = baseline and PairwiseComparison(grade_questions, baseline["completions"])
        drift_questions = self._drift_monitor.get_questions()
        questions = [*drift_questions, *grade_questions, *(comparison.questions if comparison else ())]
        timeout = self._get_timeout(len(questions))
        all_answers = self._client.request_answers(questions, timeout, uncached_count=len(drift_questions))
        drift_answers = all_answers[: len(drift_questions)]
        answers = all_answers[len(drift_questions) :]
        grades = answers[: len(rows)]

        items = [row | _get_item_fields(answer, config.rubric) for row, answer in zip(rows, grades, strict=True)]
        checks = [
            diagnostics.check_missing_grades(answers, config.max_dollars),
            diagnostics.check_self_preference(config.model, config.data_written_by),
            self._drift_monitor.check_drift(step, drift_answers, list(zip(grade_questions, grades, strict=True))),
            diagnostics.check_grade_length_bias([item["score"] for item in items], list(map(len, completions))),
        ]
        usage = {"input_tokens": self._spend.input_tokens, "output_tokens": self._spend.output_tokens}
        details: Row = {"dollars": max(self._spend.dollars, 0.0), **usage, "rubric": config.rubric}
        if baseline and comparison:
            wins, pairwise_checks = comparison.compute_wins(answers[len(rows) :])
            items = [item | {"win_rate": win} for item, win in zip(items, wins, strict=True)]
            checks += pairwise_checks
            run = "this run" if isinstance(config.against, int) else config.against
            details["against"] = f"step {baseline['step']:,} of {run}"
        for check in checks:
            details |= check.details
        return Graded(items, details, [check.warning for check in checks if check.warning])

    def _get_timeout(self, request_count: int) -> float:
        return self._config.deadline or max(MIN_DEFAULT_TIMEOUT_SECONDS, TIMEOUT_SECONDS_PER_REQUEST * request_count)


def _get_item_fields(answer: Row, rubric: Rubric) -> Row:
    if "missing" in answer:
        return dict.fromkeys(rubric, math.nan) | {"missing": answer["missing"]}
    return {key: value for key, value in answer.items() if key != "model"}
