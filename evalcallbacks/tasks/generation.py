"""Generative tasks: `Probes` grades one greedy completion per item, and `PassAtK` grades several samples."""

import math
from typing import TYPE_CHECKING, Any

from evalcallbacks.data.expectations import format_expectations
from evalcallbacks.data.fields import Fields
from evalcallbacks.data.items import load_probe_items
from evalcallbacks.data.readers.rows import Source, get_file_stem
from evalcallbacks.engine.requests import GenerationRequest, Request, ScoringRequest
from evalcallbacks.engine.text.healing import HealedGeneration
from evalcallbacks.engine.text.reasoning import START_TAG
from evalcallbacks.errors import SetupError, validate_int
from evalcallbacks.schema import Metric, Row
from evalcallbacks.stats.intervals import compute_pass_at_k
from evalcallbacks.tasks import builtin_items
from evalcallbacks.tasks.checks import Check, get_stable_name, run_check, validate_items
from evalcallbacks.tasks.item_task import BITS_PER_BYTE, BITS_PER_NAT, ItemTask
from evalcallbacks.tasks.matching.matcher import Matcher, get_grading_revision
from evalcallbacks.tasks.prompts import Prompt, get_reference_answer
from evalcallbacks.utils.io import compute_digest

if TYPE_CHECKING:
    from evalcallbacks.engine.language_model import LanguageModel
    from evalcallbacks.engine.text.tokenizer import TokenizerWrapper

Stop = str | list[str] | tuple[str, ...]

PASS_RATE = Metric("pass_rate", chance=0.0, bounds=(0.0, 1.0))
#: The fields that every item contributes to the fingerprint, in their stored order.
_GRADING_FIELDS = ("expect", "expect_exact", "expect_keywords", "expect_regex", "reference")


class Probes(ItemTask):
    """Measures the `pass_rate` of greedy completions, and the `bits_per_byte` of each item's `reference`.

    Args:
        items: A file path, or an iterable of dicts. Defaults to the built-in probes.
        name: The task name. Defaults to the file's stem.
        max_new_tokens: The maximum length of a completion.
        stop: Stop strings. They apply only after the completion's reasoning block.
        check: A function `check(item, completion) -> bool` that replaces the items' expectations.
        options: See `ItemTask`: `fields`, `template`, `chat`, `chat_template_kwargs`, `system`, `prefill`, `shots`,
            `examples`, `limit`, `seed`.
    """

    samples = 1
    temperature = 0.0

    def __init__(
        self,
        items: Source | None = None,
        *,
        name: str | None = None,
        max_new_tokens: int = 20,
        stop: Stop = (),
        check: Check | None = None,
        **options: Any,
    ) -> None:
        self.name = name or get_file_stem(items) or "probes"
        self.max_new_tokens = max_new_tokens
        self.stop = [stop] if isinstance(stop, str) else [*stop]
        self.check = check
        validate_int(f"{self.name}: max_new_tokens", max_new_tokens, 1)
        if not all(isinstance(string, str) and string for string in self.stop):
            raise SetupError(f"{self.name}: stop must contain only non-empty strings, got {stop!r}.")
        if check is not None and not callable(check):
            raise SetupError(f"{self.name}: check must be a function of an item and a completion, got {check!r}.")
        self.background = bool(getattr(check, "background", False))
        self.version = builtin_items.VERSION if items is None else None
        super().__init__(builtin_items.PROBES if items is None else items, **options)
        validate_items(check, self.items, self.name)
        self._scored_indices = [index for index, item in enumerate(self.items) if "reference" in item]
        self.metrics = [PASS_RATE, BITS_PER_BYTE] if self._scored_indices else [PASS_RATE]

    def _load_items(self, source: Source, fields: Fields | None) -> list[Row]:
        return load_probe_items(source, fields=fields, need_expectation=self.check is None)

    def _build_requests(self, prompts: list[Prompt], tokenizer: TokenizerWrapper) -> None:
        request = GenerationRequest(
            tuple(prompt.text for prompt in prompts),
            samples=self.samples,
            max_new_tokens=self.max_new_tokens,
            temperature=self.temperature,
            stop=tuple(self.stop),
            seed=self.seed,
        )
        at_boundary = [prompt.reply_separator is not None for prompt in prompts]
        self._generation = HealedGeneration(request, tokenizer, at_boundary)
        self._pairs = [prompts[index].build_pair(self.items[index]["reference"]) for index in self._scored_indices]
        self._byte_counts = [len(reference.encode()) for _, reference in self._pairs]
        self._matchers = [] if self.check else [Matcher(item) for item in self.items]

    def _find_revisions(self, prompts: list[Prompt], tokenizer: TokenizerWrapper) -> dict[str, int]:
        revisions = super()._find_revisions(prompts, tokenizer)
        # The completions are not known yet, so the task's text serves as a proxy.
        prompt_settings = [self._prompt_builder.template, self._prompt_builder.system, self._prompt_builder.prefill]
        text = repr([self.items, self._examples and self._examples[0], prompt_settings])
        may_reason = tokenizer.has_reasoning_tags or START_TAG.search(text) is not None
        return revisions | {
            "token_healing": self._generation.is_active,
            "reasoning_blocks": revisions["reasoning_blocks"] or may_reason,
            "byte_fallback": tokenizer.uses_byte_fallback(text),
            "special_tokens": tokenizer.remove_special_tokens(text) != text,
        }

    def get_requests(self) -> list[Request]:
        return [*self._generation.requests, *([ScoringRequest(tuple(self._pairs))] if self._pairs else [])]

    def run(self, lm: LanguageModel) -> list[Row]:
        """Generate and score with `lm`, and return one ungraded row per item."""
        self.prepare(lm)
        rows: list[Row] = []
        for labels, samples in zip(self._labels, self._generation.run(lm.generate_details), strict=True):
            texts, cut_off, truncated, answer_starts = zip(*samples, strict=True)
            row = {**labels, "completions": list(texts), "cut_off": sum(cut_off) / len(samples)}
            if any(answer_starts):
                row["completions"] = [sample.answer for sample in samples]
                row["reasoning"] = [sample.text[: sample.answer_start] for sample in samples]
            if truncated[0]:
                row["truncated"] = True
            rows.append(row)
        scores = lm.score_details(self._pairs) if self._pairs else []
        for index, byte_count, score in zip(self._scored_indices, self._byte_counts, scores, strict=True):
            rows[index] |= {"bits_per_byte": -score.logprob * BITS_PER_NAT / byte_count, "bytes": byte_count}
        return rows

    def grade(self, outputs: list[Row]) -> list[Row]:
        passed_by_item = self._check_completions([row["completions"] for row in outputs])
        return [
            {**row, "passed": passed, **self._compute_scores(row["completions"], sum(passed))}
            for row, passed in zip(outputs, passed_by_item, strict=True)
        ]

    def _check_completions(self, completions: list[list[str]]) -> list[list[bool]]:
        if self.check is None:
            return [list(map(matcher, texts)) for matcher, texts in zip(self._matchers, completions, strict=True)]
        samples = [(item, text) for item, texts in zip(self.items, completions, strict=True) for text in texts]
        passed = run_check(self.check, samples)
        return [passed[start : start + self.samples] for start in range(0, len(passed), self.samples)]

    def _compute_scores(self, completions: list[str], pass_count: int) -> Row:
        return {"pass_rate": float(pass_count)}

    def questions(self) -> list[Row]:
        return [
            {"prompt": prompt, "expected": format_expectations(item), "reference": get_reference_answer(item)}
            for prompt, item in zip(map(self._prompt_builder.format_question, self.items), self.items, strict=True)
        ]

    def fingerprint(self) -> dict[str, Any]:
        settings = super().fingerprint() | {"max_new_tokens": self.max_new_tokens, "stop": self.stop}
        if self.check is not None:  # A check may read any field of an item.
            return settings | {"check": get_stable_name(self.check), "grading": compute_digest(self.items)}
        grading_inputs = [
            [*map(item.get, _GRADING_FIELDS), *([item["expect_answer"]] if "expect_answer" in item else [])]
            for item in self.items
        ]
        if revision := max(map(get_grading_revision, self.items)):
            settings["grading_revision"] = revision
        return settings | {"grading": compute_digest(grading_inputs)}


class PassAtK(Probes):
    """Measures unbiased pass@k (`pass_rate`), `pass_at_1`, and the fraction of samples that are `distinct`.

    `items`, `max_new_tokens`, `stop`, `check` and `options` are as in `Probes`.

    Args:
        name: The task name. Defaults to `<file stem>_pass_at_<k>`.
        k: An item passes if any of `k` samples passes.
        samples: The number of samples per item from which pass@k is estimated.
        temperature: The sampling temperature.
    """

    def __init__(
        self,
        items: Source | None = None,
        *,
        name: str | None = None,
        k: int = 5,
        samples: int = 10,
        temperature: float = 0.8,
        max_new_tokens: int = 20,
        stop: Stop = (),
        check: Check | None = None,
        **options: Any,
    ) -> None:
        name = name or "_".join(filter(None, [get_file_stem(items), f"pass_at_{k}"]))
        validate_int(f"{name}: k", k, 1)
        validate_int(f"{name}: samples", samples, 1)
        if k > samples:
            raise SetupError(f"{name}: k is {k}, but samples is {samples}. Set samples >= k.")
        if not (isinstance(temperature, int | float) and 0 < temperature < math.inf):
            raise SetupError(f"{name}: temperature must be > 0, got {temperature!r}. For greedy decoding, use Probes.")
        self.k = k
        self.samples = samples
        self.temperature = float(temperature)
        super().__init__(items, name=name, max_new_tokens=max_new_tokens, stop=stop, check=check, **options)
        pass_at_1 = Metric("pass_at_1", chance=0.0, bounds=(0.0, 1.0))
        self.metrics = [PASS_RATE, pass_at_1, Metric("distinct", bounds=(0.0, 1.0)), *self.metrics[1:]]
        self._pass_at_k = [compute_pass_at_k(samples, pass_count, k) for pass_count in range(samples + 1)]

    def _compute_scores(self, completions: list[str], pass_count: int) -> Row:
        rates = {"pass_rate": self._pass_at_k[pass_count], "pass_at_1": pass_count / self.samples}
        return rates | {"distinct": len(set(completions)) / self.samples}

    def fingerprint(self) -> dict[str, Any]:
        sampling = {"k": self.k, "samples": self.samples, "temperature": self.temperature, "seed": self.seed}
        return super().fingerprint() | sampling
