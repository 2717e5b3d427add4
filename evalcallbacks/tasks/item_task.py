"""The base class of item-based tasks: loading, subsampling, few-shot examples, prompts and the fingerprint."""

import math
import sys
from abc import abstractmethod
from itertools import chain
from typing import TYPE_CHECKING, Any

from evalcallbacks.data.fields import LABEL_FIELDS, PROMPT_FIELDS, Fields, is_blank
from evalcallbacks.data.layouts import describe_context_ambiguity
from evalcallbacks.data.readers.rows import Source
from evalcallbacks.errors import SetupError, validate_int
from evalcallbacks.schema import Metric, Row
from evalcallbacks.tasks.base import Task
from evalcallbacks.tasks.prompts import (
    Prompt,
    PromptBuilder,
    get_prompt_text,
    get_reference_answer,
    print_first_prompt,
    validate_chat_arguments,
)
from evalcallbacks.tasks.subsampling import sample_examples, sample_indices
from evalcallbacks.tasks.substitution import find_substitutions, substitute_characters
from evalcallbacks.utils.io import compute_digest

if TYPE_CHECKING:
    from evalcallbacks.engine.language_model import LanguageModel
    from evalcallbacks.engine.text.tokenizer import TokenizerWrapper

BITS_PER_BYTE = Metric("bits_per_byte", higher_is_better=False, weight="bytes")
BITS_PER_NAT = 1 / math.log(2)


class ItemTask(Task):
    """A task whose items come from a file or an iterable. The attribute `items` holds the normalized items.

    Args:
        items: A file path, or an iterable of dicts.
        fields: A mapping from item field names to the source's column names, or a function from a row to an item.
        template: A format string over an item's fields, such as `"Question: {prompt}\\nAnswer:"`.
        chat: Render each item as a user message with the chat template. Always on for items with `messages`.
        chat_template_kwargs: Variables for the chat template, such as `{"enable_thinking": False}`.
        system: The system prompt. Without chat, it is the first paragraph of the prompt.
        prefill: The start of the answer, appended to the prompt.
        shots: The number of few-shot examples before each item (lm-eval's `num_fewshot`).
        examples: The items to sample few-shot examples from. Defaults to `items`.
        limit: The maximum number of items. A larger set is subsampled at random.
        seed: The seed for subsampling, few-shot selection and sampled completions.
    """

    delimiter = " "
    #: The version of the built-in items, or None for user-provided items.
    version: int | None = None

    def __init__(
        self,
        items: Source,
        *,
        fields: Fields | None = None,
        template: str | None = None,
        chat: bool = False,
        chat_template_kwargs: dict[str, Any] | None = None,
        system: str | None = None,
        prefill: str | None = None,
        shots: int = 0,
        examples: Source | None = None,
        limit: int | None = None,
        seed: int = 0,
    ) -> None:
        validate_int(f"{self.name}: shots", shots, 0)
        validate_int(f"{self.name}: seed", seed, 0)
        if examples is not None and not shots:
            raise SetupError(f"{self.name}: examples is set, but shots is 0. Set shots to the number of examples.")
        all_items = self._load_items(items, fields)
        indices = sample_indices([item.get("group") for item in all_items], limit, seed)
        is_subsampled = len(indices) < len(all_items)
        self.items = [{"id": str(index)} | all_items[index] for index in indices] if is_subsampled else all_items
        self.shots = shots
        self.seed = seed
        self._prompt_builder = PromptBuilder(template, chat, system, prefill, self.delimiter, chat_template_kwargs)
        validate_chat_arguments(chat_template_kwargs, self._prompt_builder.uses_chat(all_items), self.name)
        self._prompt_builder.validate_template(all_items, self.name)
        if template is None and (ambiguity := describe_context_ambiguity(all_items, fields)):
            raise SetupError(f"{self.name}: {ambiguity}")
        if template is None and fields is None:
            _validate_single_prompt_field(all_items, self.name)
        self._examples = None
        if shots:
            pool = all_items if examples is None else self._load_items(examples, fields)
            self._prompt_builder.validate_template([] if examples is None else pool, f"{self.name}, examples")
            pool = [example for example in pool if get_reference_answer(example)]
            self._examples = sample_examples(self.items, pool, shots, seed, exclude_group=examples is None)
        self._labels = [{label: item[label] for label in LABEL_FIELDS if label in item} for item in self.items]
        self._original_items = self.items
        self._tokenizer_key: tuple[str | None, str] | None = None
        self._revisions: Row = {}

    @abstractmethod
    def _load_items(self, source: Source, fields: Fields | None) -> list[Row]: ...

    @abstractmethod
    def _build_requests(self, prompts: list[Prompt], tokenizer: TokenizerWrapper) -> None:
        """Precompute everything that is the same at every evaluation."""

    def _find_revisions(self, prompts: list[Prompt], tokenizer: TokenizerWrapper) -> dict[str, int]:
        """Return the revision of each scoring rule for this task, or 0 if it gives the scores of its first version.

        Only nonzero revisions enter the fingerprint, so a change to a rule restarts only the curves that it affects.
        """
        return {
            "chat_template_date": self._prompt_builder.uses_chat(self.items) and tokenizer.chat_template_reads_date,
            "reasoning_blocks": any(prompt.skips_reasoning for prompt in prompts),
        }

    def prepare(self, lm: LanguageModel) -> None:
        tokenizer_key = (lm.tokenizer.chat_template, lm.tokenizer.fingerprint)
        if tokenizer_key == self._tokenizer_key:
            return
        examples = self._examples
        if self.version is not None:  # Users can edit their own items, but not the built-in ones.
            self.items = self._original_items
            if substitutions := find_substitutions(chain(self.items, *(examples or ())), lm.tokenizer):
                self.items = substitute_characters(self.items, substitutions)
                examples = examples and [substitute_characters(shots, substitutions) for shots in examples]
                if lm.ranks.rank == 0:
                    missing = "".join(substitutions)
                    print(
                        f"{self.name}: substituted the characters that the tokenizer lacks: {missing}", file=sys.stderr
                    )
        prompts = self._prompt_builder.render_prompts(self.items, lm.tokenizer, self.name, examples)
        if prompts[0].text != get_prompt_text(self.items[0]):
            print_first_prompt(self.name, prompts[0].text, lm)
        self._build_requests(prompts, lm.tokenizer)
        revisions = self._find_revisions(prompts, lm.tokenizer)
        self._revisions = {rule: int(revision) for rule, revision in revisions.items() if revision}
        self._tokenizer_key = tokenizer_key

    def fingerprint(self) -> dict[str, Any]:
        chat_template = self._tokenizer_key[0] if self._tokenizer_key else None
        settings = self._prompt_builder.get_fingerprint(self.items, chat_template) | self._revisions
        if self.version is not None:
            settings["version"] = self.version
        if self._examples:
            unique_examples = {id(example): example for example in chain(*self._examples)}.values()
            pairs = [
                (self._prompt_builder.format_question(example), get_reference_answer(example))
                for example in unique_examples
            ]
            settings |= {"shots": self.shots, "examples": compute_digest(pairs)}
        inputs = [self.questions(), self._labels, [item.get("messages") for item in self.items]]
        return {"task": type(self).__name__, "items": compute_digest(inputs), "count": len(self.items), **settings}


def _validate_single_prompt_field(items: list[Row], task_name: str) -> None:
    """Reject an item with two texts, such as `context` and `question`: one would be silently dropped."""
    for item_number, item in enumerate(items, 1):
        if "messages" not in item and ("question" in item or ("context" in item and "prompt" in item)):
            fields_by_text = {
                str(item[field]).strip(): field for field in PROMPT_FIELDS if not is_blank(item.get(field))
            }
            if len(fields_by_text) > 1:
                first, second, *_ = fields_by_text.values()
                raise SetupError(
                    f'{task_name}, item {item_number}: "{first}" and "{second}" are both given. '
                    f'Combine them with a template, such as template="{{{first}}}\\n{{{second}}}".'
                )
