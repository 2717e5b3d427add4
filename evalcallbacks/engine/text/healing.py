"""Token healing: generates from the last token boundary of a prompt that ends in whitespace.

In training, a line break and the next line's indentation may be one token, so a prompt that ends between them is
out of distribution. The model is given the prompt without its trailing whitespace and generates that again. A
completion that does not is rejected, and is generated from a prompt that keeps the whitespace.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, NamedTuple

from evalcallbacks.engine.requests import Completion, DelayedStop, GenerationRequest
from evalcallbacks.errors import SetupError

if TYPE_CHECKING:
    from evalcallbacks.engine.text.tokenizer import TokenizerWrapper

#: Appended to a prompt to see whether its last token can merge with what follows. The first is an ordinary word.
_LINE_STARTS = ("a", " a", "  a", "    a", "        a", "\ta", "\t\ta")
_BLANK_LINES = ("\n", "\n    a")
#: Token boundaries are examined on this many characters before the trailing whitespace.
_CONTEXT_CHARACTER_COUNT = 24

type Generate = Callable[..., list[list[Completion]]]


class _Rollback(NamedTuple):
    """The suffix that is removed from a prompt, for the model to generate again."""

    removed: str
    token_count: int = 0  #: The maximum token count of `removed`, which does not count against `max_new_tokens`.
    fallback: _Rollback | None = None  #: The rollback of the second attempt; None if this one is always accepted.


class _Group(NamedTuple):
    """The prompts at `indices`, which share a rollback. Without one, only their trailing spaces are removed."""

    indices: list[int]
    rollback: _Rollback | None
    request: GenerationRequest


class HealedGeneration:
    """Runs `request` with token healing. Each completion continues its whole prompt, whitespace included.

    Args:
        request: The prompts as they were written, and the sampling parameters.
        tokenizer: Decides which prompts end inside a token.
        at_boundary: For each prompt, whether its end is known to be a token boundary, as a chat template's is.
    """

    def __init__(self, request: GenerationRequest, tokenizer: TokenizerWrapper, at_boundary: Sequence[bool]) -> None:
        self._request = request
        self._stop = [string for string in request.stop if isinstance(string, str)]
        # A token carries the space before its word, so trailing spaces are removed for every tokenizer.
        self._spaces = [prompt[len(prompt.rstrip(" ")) :] for prompt in request.prompts]
        plan_rollback = cache(partial(_plan_rollback, tokenizer))
        indices_by_rollback: dict[_Rollback | None, list[int]] = {}
        for index, (prompt, is_boundary) in enumerate(zip(request.prompts, at_boundary, strict=True)):
            stem = prompt.rstrip()
            rollback = None if is_boundary else plan_rollback(stem[-_CONTEXT_CHARACTER_COUNT:], prompt[len(stem) :])
            if rollback is None and any(string in self._spaces[index] for string in self._stop):
                rollback = _Rollback(self._spaces[index])
            indices_by_rollback.setdefault(rollback, []).append(index)
        self._groups = [
            self._build_group(indices, rollback, request.seed + seed_offset)
            for seed_offset, (rollback, indices) in enumerate(indices_by_rollback.items())
        ]

    @property
    def requests(self) -> list[GenerationRequest]:
        """The requests of the first attempt. Those of the second depend on its completions."""
        return [group.request for group in self._groups]

    @property
    def is_active(self) -> bool:
        """Whether any prompt needs more than the removal of trailing spaces."""
        return any(group.rollback is not None for group in self._groups)

    def run(self, generate: Generate) -> list[list[Completion]]:
        """Return the samples of each prompt. `generate` is `LanguageModel.generate_details`."""
        results: dict[int, list[Completion]] = {}
        for group in self._groups:
            results |= self._run_group(group, generate)
        return [results[index] for index in range(len(results))]

    def _run_group(self, group: _Group, generate: Generate) -> dict[int, list[Completion]]:
        results = dict(zip(group.indices, generate(**vars(group.request)), strict=True))
        rejected: dict[int, list[int]] = {}
        for index, samples in results.items():
            removed = self._spaces[index] if group.rollback is None else group.rollback.removed
            if removed:
                lengths = [_match_removed_text(sample.text, removed) for sample in samples]
                results[index] = [
                    self._remove_prefix(sample, length or 0) for sample, length in zip(samples, lengths, strict=True)
                ]
                if None in lengths:
                    rejected[index] = [sample_index for sample_index, length in enumerate(lengths) if length is None]
        if rejected and group.rollback and group.rollback.fallback:
            # The random numbers that led to a rejection are not uniform, so the second attempt takes another seed.
            retry = self._build_group(list(rejected), group.rollback.fallback, group.request.seed + len(self._groups))
            for index, samples in self._run_group(retry, generate).items():
                for sample_index in rejected[index]:
                    results[index][sample_index] = samples[sample_index]
        return results

    def _build_group(self, indices: list[int], rollback: _Rollback | None, seed: int) -> _Group:
        request = self._request
        prompts = [request.prompts[index] for index in indices]
        if rollback is None:
            stems = tuple(prompt.rstrip(" ") for prompt in prompts)
            return _Group(indices, None, replace(request, prompts=stems, seed=seed))
        stop = tuple(DelayedStop(string, len(rollback.removed)) for string in self._stop)
        healed_request = replace(
            request,
            prompts=tuple(prompt.removesuffix(rollback.removed) for prompt in prompts),
            max_new_tokens=request.max_new_tokens + rollback.token_count,
            stop=stop,
            seed=seed,
        )
        return _Group(indices, rollback, healed_request)

    def _remove_prefix(self, completion: Completion, length: int) -> Completion:
        text = completion.text[length:]
        cut_off = completion.cut_off
        answer_start = max(completion.answer_start - length, 0)
        # If `length` is below the offset of a `DelayedStop`, the characters in between were not searched.
        stop_indices = [index for string in self._stop if (index := text.find(string, answer_start)) >= 0]
        if stop_indices:
            text = text[: min(stop_indices)]
            cut_off = False
        return Completion(text, cut_off, completion.truncated, answer_start)


def _plan_rollback(tokenizer: TokenizerWrapper, stem: str, whitespace: str) -> _Rollback | None:
    """Return the rollback of `stem + white_space`, or None if it is enough to remove its trailing spaces."""
    if not whitespace.strip(" "):
        return None
    prompt = stem + whitespace

    @cache
    def encode(text: str) -> list[int]:
        with suppress(SetupError):  # The vocabulary may not cover a continuation.
            (ids,) = tokenizer.encode([text])
            return ids
        return []

    def is_boundary(length: int, continuations: Sequence[str]) -> bool:
        prefix = encode(prompt[:length])
        return all(ids[: len(prefix)] == prefix for text in continuations if (ids := encode(prompt + text)))

    # If a token joins punctuation and line breaks (Llama 3), excluding a blank line does not justify a rollback.
    continuations = _LINE_STARTS + (_BLANK_LINES if is_boundary(len(stem), _BLANK_LINES) else ())
    if is_boundary(len(prompt.rstrip(" ")), continuations):
        return None
    start = next(length for length in range(len(stem), -1, -1) if is_boundary(length, continuations))
    # The second attempt ends at the last boundary that the prompt has when a word follows it.
    fallback_lengths = (length for length in range(len(prompt), len(stem), -1) if is_boundary(length, _LINE_STARTS[:1]))
    fallback_removed = prompt[next(fallback_lengths, len(prompt.rstrip(" "))) :]
    fallback = _Rollback(fallback_removed, len(fallback_removed.rstrip(" ")))
    prompt_token_count = max(len(encode(prompt)), len(encode(prompt + _LINE_STARTS[0])) - 1)
    return _Rollback(prompt[start:], max(prompt_token_count - len(encode(prompt[:start])), 1), fallback)


def _match_removed_text(text: str, removed: str) -> int | None:
    """Return the length of the prefix of `text` that regenerates `removed`, or None if there is no such prefix.

    The number of blank lines may differ, since the line that follows is valid after either.
    """
    if text.startswith(removed):
        return len(removed)
    _, line_break, indentation = removed.rpartition("\n")
    content = text.lstrip()
    line_start = text.rfind("\n", 0, len(text) - len(content)) + 1
    if removed.isspace() and line_break and line_start and content and text.startswith(indentation, line_start):
        return line_start + len(indentation)
    return None
