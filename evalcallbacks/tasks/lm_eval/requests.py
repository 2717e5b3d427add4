"""Translates lm-eval's three request types to engine requests, and the results back."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from evalcallbacks.engine.requests import GenerationRequest, Request, ScoringRequest
from evalcallbacks.errors import SetupError
from evalcallbacks.tasks.prompts import Prompt, join_context_and_answer

if TYPE_CHECKING:
    from evalcallbacks.engine.language_model import LanguageModel

#: The default of transformers, and therefore of lm-eval.
DEFAULT_TOP_K = 50
#: Generation settings that the engine does not support, with the value at which each has no effect.
_NO_OP_VALUES = {"num_beams": 1, "repetition_penalty": 1, "no_repeat_ngram_size": 0, "min_new_tokens": 0}
_NO_OP_SAMPLING_VALUES = {"top_p": 1, "min_p": 0, "typical_p": 1}


class Response(NamedTuple):
    """The result of one instance. `values` has one entry per repeat, in lm-eval's format."""

    values: list[Any]
    truncated: bool = False
    cut_off: float | None = None


class RequestAdapter:
    """A fixed list of lm-eval `Instance`s, grouped by request type. The dicts are keyed by instance index."""

    def __init__(self, instances: Iterable[Any], max_new_tokens: int | None, seed: int) -> None:
        self.instances = list(instances)
        #: Whether a context ends inside a reasoning block, which is closed before its continuation is scored.
        self.closes_reasoning = False
        self.pairs: dict[int, tuple[str, str]] = {}
        self.documents: dict[int, str] = {}
        #: Grouped by generation settings, which are held as a request without prompts.
        self.prompts: dict[GenerationRequest, dict[int, str]] = {}
        for index, instance in enumerate(self.instances):
            if instance.request_type == "loglikelihood":
                self.pairs[index] = self._build_pair(*instance.args[:2])
            elif instance.request_type == "loglikelihood_rolling":
                self.documents[index] = instance.args[0]
            else:
                self.prompts.setdefault(_parse_settings(instance, max_new_tokens, seed), {})[index] = instance.args[0]

    def get_requests(self) -> list[Request]:
        """Return the scoring and generation requests that `compute_responses` makes."""
        requests: list[Request] = [ScoringRequest(tuple(self.pairs.values()))] if self.pairs else []
        return requests + [self._build_generation_request(settings) for settings in self.prompts]

    def compute_responses(self, lm: LanguageModel) -> list[Response]:
        """Return one response per instance, in order."""
        responses = {}
        scores = lm.score_details(list(self.pairs.values())) if self.pairs else []
        for index, score in zip(self.pairs, scores, strict=True):
            responses[index] = Response(
                [(score.logprob, score.greedy)] * self._get_repeat_count(index), score.truncated
            )
        window_scores = lm.score_text(list(self.documents.values())) if self.documents else []
        for index, scores in zip(self.documents, window_scores, strict=True):
            logprob = sum(score.logprob for score in scores)
            responses[index] = Response([logprob] * self._get_repeat_count(index), len(scores) > 1)
        for settings, prompts in self.prompts.items():
            generated = lm.generate_details(**vars(self._build_generation_request(settings)))
            for index, samples in zip(prompts, generated, strict=True):
                cut_off = sum(sample.cut_off for sample in samples) / len(samples)
                # lm-eval's filters expect text without special tokens.
                texts = [lm.tokenizer.remove_special_tokens(sample.answer) for sample in samples]
                responses[index] = Response(texts, samples[0].truncated, cut_off)
        return [responses[index] for index in range(len(self.instances))]

    def _build_pair(self, context: str, continuation: str) -> tuple[str, str]:
        prompt = Prompt(context)
        if not prompt.skips_reasoning:
            return join_context_and_answer(context, continuation, "")
        self.closes_reasoning = True
        return prompt.build_pair(continuation, "")

    def _build_generation_request(self, settings: GenerationRequest) -> GenerationRequest:
        """Token healing is not applied, because lm-eval does not apply it."""
        return replace(settings, prompts=tuple(self.prompts[settings].values()))

    def _get_repeat_count(self, index: int) -> int:
        return self.instances[index].repeats or 1


def _parse_settings(instance: Any, max_new_tokens: int | None, seed: int) -> GenerationRequest:
    from lm_eval.models.utils import normalize_gen_kwargs

    settings = normalize_gen_kwargs(instance.args[1])
    temperature = float(settings.get("temperature", 1.0)) if settings["do_sample"] else 0.0
    for name, no_op_value in (_NO_OP_VALUES | (_NO_OP_SAMPLING_VALUES if temperature else {})).items():
        if settings.get(name) not in (None, no_op_value):
            raise SetupError(
                f"{instance.task_name} generates with {name}={settings[name]}, which the engine does not support. "
                'Replace "generation_kwargs" with `overrides`.'
            )
    top_k = settings.get("top_k", DEFAULT_TOP_K) if temperature else None
    return GenerationRequest(
        prompts=(),
        samples=instance.repeats or 1,
        max_new_tokens=max_new_tokens or settings["max_gen_toks"],
        temperature=temperature,
        top_k=top_k if top_k and top_k > 0 else None,
        stop=tuple(string for string in settings["until"] if string),
        seed=seed,
    )
