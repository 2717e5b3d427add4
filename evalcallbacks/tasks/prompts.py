"""Renders items as plain or chat prompts, and joins prompts and answers into the pairs to score."""

import re
import string
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from evalcallbacks.data.fields import CaseInsensitiveRow
from evalcallbacks.engine.text.reasoning import START_TAG, close_open_block, find_answer_start, find_open_block
from evalcallbacks.errors import RowErrors, SetupError, format_value
from evalcallbacks.schema import Row
from evalcallbacks.tasks.cloze import Cloze, find_cloze
from evalcallbacks.utils.io import compute_digest
from evalcallbacks.utils.text import UNSPACED_SCRIPT

if TYPE_CHECKING:
    from evalcallbacks.engine.language_model import LanguageModel
    from evalcallbacks.engine.text.tokenizer import TokenizerWrapper

MAX_PRINTED_CHARACTERS = 2_000
#: Arguments of `apply_chat_template` that the tasks set themselves.
_RESERVED_CHAT_ARGUMENTS = ("messages", "tokenize", "add_generation_prompt", "continue_final_message", "chat_template")
_QUESTION = {"role": "user", "content": "Hi"}
_REPLY = {"role": "assistant", "content": "Hello"}

# A period before a digit starts a number. A straight quotation mark is a closing one unless a word follows it.
_CLOSING_PUNCTUATION = re.compile(r"""[,;:!?)\]}%…”»]|\.(?!\d)|["'\u2019](?!\w)|['\u2019](?:s|t|d|m|ll|re|ve)\b""")


def join_context_and_answer(context: str, answer: str, delimiter: str = " ") -> tuple[str, str]:
    """Return the (context, continuation) pair to score. Trailing whitespace moves from `context` to the answer.

    >>> [join_context_and_answer(*pair) for pair in [("He", "ran."), ("He ", "ran."), ("He ran", "."), ("他", "跑了")]]
    [('He', ' ran.'), ('He', ' ran.'), ('He ran', '.'), ('他', '跑了')]
    """
    stripped = context.rstrip()
    if len(stripped) < len(context):
        return stripped, context[len(stripped) :] + answer
    if not context or answer[:1].isspace() or _CLOSING_PUNCTUATION.match(answer):
        return context, answer
    if delimiter == " " and (
        UNSPACED_SCRIPT.match(context[-1]) or (UNSPACED_SCRIPT.match(answer) and context[-1] not in ":.?!")
    ):
        return context, answer
    return context, delimiter + answer


@dataclass(frozen=True)
class Prompt:
    """A rendered prompt."""

    text: str
    #: The whitespace before the assistant's text. None unless `text` ends with a chat template's generation prompt.
    reply_separator: str | None = None
    #: The text that the chat template inserts before an answer without reasoning.
    empty_reasoning: str = ""
    #: Whether `text` closes a reasoning block before the prefill.
    has_closed_block: bool = False

    @property
    def skips_reasoning(self) -> bool:
        """Whether an empty reasoning block is inserted before the answer."""
        return self.has_closed_block or self.answer_context != self.text

    @cached_property
    def answer_context(self) -> str:
        """The text that an answer follows directly. It never ends inside a reasoning block."""
        return close_open_block(self.text + self.empty_reasoning)

    def get_context(self, answer: str) -> str:
        """Return the text that `answer` follows. An answer that opens or closes a reasoning block continues `text`."""
        open_block = find_open_block(self.text)
        answer_start = find_answer_start(answer, open_block)
        has_reasoning = answer_start is not None if open_block else answer_start != 0
        return self.text if has_reasoning else self.answer_context

    def build_pair(self, answer: str, delimiter: str = " ") -> tuple[str, str]:
        """Return the (context, continuation) pair that scores `answer`."""
        context = self.text if self.answer_context == self.text else self.get_context(answer)
        if context != self.text:  # The tokens that close the block are not scored.
            return context, answer.lstrip(" ")
        if self.reply_separator is None:
            return join_context_and_answer(context, answer, delimiter)
        stripped = context.rstrip(" ")
        return stripped, context[len(stripped) :] + self.reply_separator + answer.lstrip(" ")


@dataclass(frozen=True)
class ChatFormat:
    """A tokenizer's chat template and its arguments. Raises `SetupError` if it is missing or ignores an argument."""

    tokenizer: TokenizerWrapper
    task_name: str
    arguments: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        template = self.tokenizer.chat_template
        if template is None:
            raise SetupError(
                f"{self.task_name} is a chat task, but the tokenizer has no chat template. "
                "Pass a transformers tokenizer that has one, or specify the format with `template`."
            )
        for key in self.arguments or ():
            if not re.search(rf"\b{re.escape(key)}\b", template):
                raise SetupError(
                    f"{self.task_name}: chat_template_kwargs has {key!r}, which the tokenizer's chat template "
                    "does not read. Correct the name or remove it."
                )

    def render_prompt(self, messages: Sequence[Row], prefill: str = "") -> Prompt:
        """Return the prompt for the reply to `messages`. `prefill` is the start of the answer."""
        text = self.tokenizer.render_chat(messages, self.arguments)
        prompt = Prompt(text, self._reply_separator, self._empty_reasoning)
        if not prefill:
            return prompt
        context = prompt.get_context(prefill)
        if context == prompt.text:
            return Prompt(context + self._reply_separator + prefill)
        return Prompt(context + prefill, has_closed_block=True)

    @cached_property
    def _reply_separator(self) -> str:
        """The space that some templates write before a reply but omit from the generation prompt."""
        conversation = self.tokenizer.render_chat([_QUESTION, _REPLY, _QUESTION], self.arguments)
        return " " if conversation.startswith(f"{self._generation_prompt} {_REPLY['content']}") else ""

    @cached_property
    def _empty_reasoning(self) -> str:
        """The empty block (Qwen3) or the channel header (gpt-oss) between the generation prompt and a last reply."""
        if not START_TAG.search(self.tokenizer.chat_template or ""):
            return ""
        conversation = self.tokenizer.render_chat([_QUESTION, _REPLY], self.arguments, add_generation_prompt=False)
        before_reply = conversation.rpartition(_REPLY["content"])[0]
        if not before_reply.startswith(self._generation_prompt):
            return ""
        text = before_reply.removeprefix(self._generation_prompt)
        return text if find_answer_start(text, find_open_block(self._generation_prompt)) == len(text) else ""

    @cached_property
    def _generation_prompt(self) -> str:
        return self.tokenizer.render_chat([_QUESTION], self.arguments)


@dataclass(frozen=True)
class PromptBuilder:
    """Builds prompts from items. See `ItemTask` for the fields. `delimiter` separates an example from its answer."""

    template: str | None = None
    chat: bool = False
    system: str | None = None
    prefill: str | None = None
    delimiter: str = " "
    chat_template_kwargs: Mapping[str, Any] | None = None

    def validate_template(self, items: Sequence[Row], name: str) -> None:
        """Raise `SetupError` if `template` is malformed or cannot be filled from every item."""
        if self.template is None:
            return
        try:
            has_fields = any(field for _, field, _, _ in string.Formatter().parse(self.template))
        except ValueError as error:
            raise SetupError(f"{name}: the template is malformed: {error}. Double each literal brace.") from None
        if not has_fields:
            raise SetupError(f"{name}: the template has no field. Add a placeholder such as {{prompt}}.")
        errors = RowErrors(name)
        for row_number, item in enumerate(items, 1):
            try:
                self.format_question(item)
            except (LookupError, AttributeError, TypeError, ValueError) as error:
                errors.add(row_number, f"cannot fill the template ({error!r}) from {format_value(list(item))}.")
        errors.raise_if_any()

    def render_prompts(
        self, items: Sequence[Row], tokenizer: TokenizerWrapper, name: str, examples: Sequence[Sequence[Row]] | None
    ) -> list[Prompt]:
        """Return the prompt of each item. `examples` has one list of few-shot examples per item."""
        chat = ChatFormat(tokenizer, name, self.chat_template_kwargs) if self.uses_chat(items) else None
        return [
            self._render_chat(item, shots, chat) if chat and self.uses_chat([item]) else self._render_plain(item, shots)
            for item, shots in zip(items, examples or [()] * len(items), strict=True)
        ]

    def uses_chat(self, items: Sequence[Row]) -> bool:
        """Return whether any of `items` is rendered with the chat template."""
        return self.chat or any("messages" in item for item in items)

    def get_fingerprint(self, items: Sequence[Row], chat_template: str | None) -> dict[str, Any]:
        """Return the prompt settings for a task's fingerprint. The keys are stored data."""
        settings: Row = {"template": self.template, "chat": self.chat, "system": self.system}
        settings |= {"prefill": self.prefill, "delimiter": self.delimiter}
        if self.uses_chat(items):
            settings["chat_template"] = compute_digest(chat_template)
            if self.chat_template_kwargs:
                settings["chat_template_kwargs"] = compute_digest(self.chat_template_kwargs)
        return settings

    def format_question(self, item: Row) -> str:
        """Return the item's text, formatted with `template`."""
        text = get_prompt_text(item)
        if self.template is None:
            return text
        return self.template.format_map(CaseInsensitiveRow({"context": text, "prompt": text, "question": text} | item))

    def find_cloze(self, item: Row) -> Cloze | None:
        """Return the item's question split at its blank, or None if the choice should follow the text instead."""
        if "choices" not in item or "prompt" in item or self.prefill or self.uses_chat([item]):
            return None
        text = get_prompt_text(item)
        cloze = find_cloze(text, item["choices"])
        if cloze is None:
            return None
        template_start, item_text, template_end = self.format_question(item).rpartition(text.rstrip())
        if not item_text or re.search(r"\w", template_end):
            return None
        return Cloze(template_start + cloze.before, cloze.after + template_end.rstrip())

    def _render_plain(self, item: Row, examples: Sequence[Row]) -> Prompt:
        def render_context(item: Row) -> str:
            question = self.format_question(item)
            return "".join(join_context_and_answer(question, self.prefill)) if self.prefill else question

        def render_example(example: Row) -> str:
            if cloze := self.find_cloze(example):
                return cloze.fill(get_reference_answer(example))
            return "".join(Prompt(render_context(example)).build_pair(get_reference_answer(example), self.delimiter))

        system = [self.system] if self.system else []
        return Prompt("\n\n".join([*system, *map(render_example, examples), render_context(item)]))

    def _render_chat(self, item: Row, examples: Sequence[Row], chat_format: ChatFormat) -> Prompt:
        turns, prefill = self._get_turns(item)
        item_system = [turn for turn in turns if turn["role"] == "system"]
        messages = item_system or ([{"role": "system", "content": self.system}] if self.system else [])
        for example in examples:
            example_turns, example_prefill = self._get_turns(example)
            reply = "".join(join_context_and_answer(example_prefill, get_reference_answer(example), self.delimiter))
            messages += [turn for turn in example_turns if turn["role"] != "system"]
            messages.append({"role": "assistant", "content": reply.lstrip(" ")})
        return chat_format.render_prompt(messages + [turn for turn in turns if turn["role"] != "system"], prefill)

    def _get_turns(self, item: Row) -> tuple[list[Row], str]:
        """Return the messages before the reply, and the reply's prefill. A final assistant message is the prefill."""
        turns = list(item.get("messages") or [{"role": "user"}])
        prefill = turns.pop()["content"] if turns[-1]["role"] == "assistant" else self.prefill
        last_index = max(index for index, turn in enumerate(turns) if turn["role"] == "user")
        turns[last_index] = turns[last_index] | {"content": self.format_question(item)}
        return turns, prefill or ""


def print_first_prompt(name: str, text: str, lm: LanguageModel) -> None:
    """Print the `repr` of a prompt to stderr on rank 0. The escapes expose whitespace errors."""
    if lm.ranks.rank == 0:
        half = MAX_PRINTED_CHARACTERS // 2
        quoted = repr(text) if len(text) <= MAX_PRINTED_CHARACTERS else f"{text[:half]!r} ... {text[-half:]!r}"
        print(f"{name}: the first rendered prompt is {quoted}", file=sys.stderr)


def get_prompt_text(item: Row) -> str:
    """Return the item's text before templating: its last user message, `prompt` or `context`."""
    if "messages" in item:
        return str(next(turn["content"] for turn in reversed(item["messages"]) if turn["role"] == "user"))
    return str(item["prompt"] if "prompt" in item else item.get("context", ""))


def get_reference_answer(item: Row) -> str:
    """Return a correct answer to `item`, or "" if it has none."""
    if "prompt" not in item and "choices" in item and "answer" in item:
        return str(item["choices"][item["answer"]])
    fields = ("reference", "expect_answer", "expect_exact", "expect", "expect_keywords")
    answer = next(filter(None, map(item.get, fields)), "")
    return str(answer if isinstance(answer, str) else answer[0])


def validate_chat_arguments(arguments: Mapping[str, Any] | None, uses_chat: bool, name: str) -> None:
    """Raise `SetupError` for a `chat_template_kwargs` that is invalid for every chat template."""
    if arguments is None:
        return
    if not isinstance(arguments, Mapping) or not all(isinstance(key, str) for key in arguments):
        raise SetupError(f"{name}: chat_template_kwargs must be a dict with string keys, got {arguments!r}.")
    if arguments and not uses_chat:
        raise SetupError(f"{name}: chat_template_kwargs is set, but no item uses the chat template. Set chat=True.")
    for key in _RESERVED_CHAT_ARGUMENTS:
        if key in arguments:
            raise SetupError(f"{name}: chat_template_kwargs must not contain {key!r}, which the task sets.")
