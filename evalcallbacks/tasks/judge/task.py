"""The `Judge` task: samples completions from the model and grades them in the background."""

import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evalcallbacks.data.fields import Fields
from evalcallbacks.data.items import load_probe_items
from evalcallbacks.data.readers.rows import Source, get_file_stem
from evalcallbacks.errors import SetupError
from evalcallbacks.schema import Metric, Row
from evalcallbacks.tasks.base import Graded
from evalcallbacks.tasks.checks import get_stable_name
from evalcallbacks.tasks.generation import Probes
from evalcallbacks.tasks.judge.diagnostics import MAX_MISSING_FRACTION
from evalcallbacks.tasks.judge.graders import DEFAULT_MODEL
from evalcallbacks.tasks.judge.grading import GradingSession, JudgeConfig
from evalcallbacks.tasks.judge.prompt import MAX_GRADE, Question, build_rubric
from evalcallbacks.utils.io import compute_digest

if TYPE_CHECKING:
    from evalcallbacks.engine.language_model import LanguageModel

logger = logging.getLogger("evalcallbacks")

STORY_OPENINGS = Path(__file__).parents[1] / "data" / "story_openings.jsonl"
WIN_RATE = Metric("win_rate", bounds=(0.0, 1.0), max_missing=MAX_MISSING_FRACTION)


class Judge(Probes):
    """LLM-as-a-judge: grades one completion per prompt from 0 to 5, as an overall `score` and on each rubric axis."""

    votes = False

    def __init__(
        self,
        prompts: Source | None = None,
        *,
        name: str | None = None,
        rubric: str | dict[str, str] | None = None,
        model: str | None = None,
        grader: Callable[[Question], object] | None = None,
        against: int | str | Path | None = None,
        data_written_by: str | list[str] | None = None,
        max_dollars: float = 5.0,
        prices: tuple[float, float] | None = None,
        concurrency: int = 16,
        deadline: float | None = None,
        background: bool = True,
        cache_dir: str | Path | None = None,
        base_url: str | None = None,
        max_new_tokens: int = 150,
        temperature: float = 0.8,
        **options: Any,
    ) -> None:
        """
        Args:
            prompts: A file, or an iterable of strings or dicts. Default: 100 story openings.
            name: The task name. Default: the file's stem, or "judge".
            rubric: A description of a good completion, or one per axis. Default: five axes for stories.
            model: The Claude model that grades. Default: a pinned Haiku. With `grader`, the model that it calls.
            grader: A function that answers a `Question`, instead of the Anthropic API.
            against: The pairwise baseline: a step of this run, or another run's directory. Adds a `win_rate` metric.
            data_written_by: The model families that generated the training data, for the self-preference check.
            max_dollars: The spending limit for the whole run, including its resumes.
            prices: Dollars per million input and output tokens. Default: the list prices of `model`.
            concurrency: The maximum number of requests in flight.
            deadline: The timeout in seconds for grading one evaluation. Default: 2 per request, and at least 120.
            background: If False, training blocks until the grades arrive, and `grader` runs on the training thread.
            cache_dir: A response cache directory to share between runs. Default: one cache per run.
            base_url: The URL of a gateway to the Anthropic API.
            max_new_tokens: The maximum length of a completion.
            temperature: The sampling temperature of the completions.
            options: `stop`, `fields`, `template`, `chat`, `system`, `prefill`, `chat_template_kwargs`, `limit`, `seed`,
                as for `Probes`.
        """
        name = name or get_file_stem(prompts) or "judge"
        if options.get("check") is not None:
            raise SetupError(f"{name}: Judge does not accept `check`. Pass the function as `grader`.")
        if not (isinstance(temperature, int | float) and 0 <= temperature < math.inf):
            raise SetupError(f"{name}: temperature must be a finite number >= 0, got {temperature!r}.")
        families = [data_written_by] if isinstance(data_written_by, str) else list(data_written_by or ())
        if families and grader is not None and model is None:
            raise SetupError(f"{name}: data_written_by requires `model`, the name of the model that `grader` calls.")
        if cache_dir is not None and grader is not None and model is None:
            raise SetupError(f"{name}: cache_dir requires `model`, which identifies `grader` in the cache keys.")
        model = model or (DEFAULT_MODEL if grader is None else get_stable_name(grader))
        axes = build_rubric(rubric)
        self.config = JudgeConfig(
            name=name,
            rubric=axes,
            model=model,
            grader=grader,
            against=against,
            data_written_by=families,
            max_dollars=max_dollars,
            prices=prices,
            concurrency=concurrency,
            deadline=deadline,
            background=background,
            cache_dir=cache_dir,
            base_url=base_url,
        )
        source = STORY_OPENINGS if prompts is None else prompts
        super().__init__(source, name=name, max_new_tokens=max_new_tokens, **options)
        self.temperature = float(temperature)
        self.background = background
        axis_metrics = [Metric(axis, bounds=(0.0, MAX_GRADE), max_missing=MAX_MISSING_FRACTION) for axis in axes]
        self.metrics = [*axis_metrics, *([] if against is None else [WIN_RATE]), *self.metrics[1:]]
        self._session: GradingSession | None = None

    def _load_items(self, source: Source, fields: Fields | None) -> list[Row]:
        return load_probe_items(source, fields=fields, need_expectation=False)

    def begin(self, folder: Path | None, evaluations: int | None) -> None:
        """Validate the credentials and the model with a test request, and log the estimated cost of the run."""
        if folder is None and self._session is not None and self._session.directory is None:
            return  # Calls of `evaluate` share one cache and one spending limit.
        prompts = [question["prompt"] for question in self.questions()]
        session = GradingSession(self.config, prompts, folder and folder / f"judge-{compute_digest(self.name)}")
        for message in session.send_test_requests() + session.describe_cost(self.max_new_tokens, evaluations):
            logger.warning("%s: %s", self.name, message)
        self._session = session

    def run(self, lm: LanguageModel) -> Any:
        return {"step": lm.step, "rows": super().run(lm)}

    def grade(self, outputs: Any) -> Graded:  # type: ignore[override]
        if self._session is None:
            self.begin(None, 1)
        assert self._session is not None
        return self._session.grade(outputs["step"], outputs["rows"])

    def questions(self) -> list[Row]:
        """Return the full context of each completion, as the judge and human raters see it."""
        prefill = [self._prompt_builder.prefill] if self._prompt_builder.prefill else []
        prompts = [_format_conversation(item) or self._prompt_builder.format_question(item) for item in self.items]
        return [{"prompt": "\n".join([prompt, *prefill])} for prompt in prompts]

    def fingerprint(self) -> dict[str, Any]:
        """Return the inputs that identify this task's curves. The keys and the digested text are fixed."""
        rubric_digest = compute_digest(Question(self.config.rubric, "", ("",)).instructions)
        judge_fields: Row = {"judge": self.config.model, "rubric": rubric_digest}
        if (against := self.config.against) is not None:
            judge_fields["against"] = Path(against).as_posix() if isinstance(against, str | Path) else int(against)
        return super().fingerprint() | judge_fields | {"temperature": self.temperature, "seed": self.seed}

    def __getstate__(self) -> dict[str, Any]:
        """Exclude the grading session, whose client holds the API key."""
        return self.__dict__ | {"_session": None}


def _format_conversation(item: Row) -> str:
    turns = item.get("messages", ())
    return "\n\n".join(f"{turn['role']}: {turn['content']}" for turn in turns) if len(turns) > 1 else ""
