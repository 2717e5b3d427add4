"""Finds benchmark items in the training text. The text of an item is its question with its reference answer."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from evalcallbacks.audit.contamination.index import HashedText
from evalcallbacks.audit.contamination.search import Match, Phrase, ProgressCallback, find_phrases
from evalcallbacks.schema import Row
from evalcallbacks.tasks.base import Task
from evalcallbacks.tasks.cloze import find_cloze
from evalcallbacks.tasks.item_task import ItemTask
from evalcallbacks.tasks.prompts import get_prompt_text, get_reference_answer, join_context_and_answer
from evalcallbacks.utils.text import UNSPACED_SCRIPT

#: Shorter items occur in any large corpus by chance, so a match is not evidence of contamination.
MIN_WORDS = 8
#: A prefix or suffix is treated as a template only if at least this many distinct prompts share it.
MIN_TEMPLATE_PROMPTS = 5


@dataclass(frozen=True)
class Contamination:
    """The matches of one task by item index. Items under `MIN_WORDS` words are in `short`, never in `leaked`."""

    corpus_path: str
    item_count: int
    leaked: dict[int, Match]
    short: dict[int, Match | None]

    @property
    def exact_count(self) -> int:
        return sum(match.exact for match in self.leaked.values())

    def format_summary(self) -> str:
        """Return a one-line summary with the location of the first match."""
        summary = f"{len(self.leaked):,} of {self.item_count:,} items are in the training text"
        if self.leaked:
            index, match = next(iter(self.leaked.items()))
            summary += f" ({self.exact_count:,} exact), such as item {index + 1:,} in {match.file}, line {match.line:,}"
        return summary + (f"; {len(self.short):,} under {MIN_WORDS} words are not counted." if self.short else ".")

    def to_dict(self) -> Row:
        """Return the task's entry in run.json."""
        leaked = list(self.leaked)
        totals = {"text": self.corpus_path, "items": self.item_count}
        counts = {"exact": self.exact_count, "near": len(leaked) - self.exact_count, "short": len(self.short)}
        return totals | counts | {"leaked": leaked, "share": len(leaked) / self.item_count}


def to_run_metadata(results: Mapping[str, Contamination]) -> Row:
    """Return the run metadata that the gate's contamination check reads."""
    return {"contamination": {name: result.to_dict() for name, result in results.items()}}


def find_contamination(tasks: Iterable[Task], path: str | Path) -> dict[str, Contamination]:
    """Search the corpus at `path` for the items of all tasks in one pass. Tasks without questions are omitted."""
    texts = {
        task.name: get_item_texts(task.items) if isinstance(task, ItemTask) else get_question_texts(task.questions())
        for task in tasks
    }
    return search_training_text(texts, path)


def search_training_text(
    texts_by_task: Mapping[str, Sequence[str]], path: str | Path, progress: ProgressCallback = None
) -> dict[str, Contamination]:
    """Search the corpus at `path` for the item texts of each task. Tasks without texts are omitted."""
    phrases = {name: [Phrase(text, has_min_words(text)) for text in texts] for name, texts in texts_by_task.items()}
    matches = iter(find_phrases([phrase for group in phrases.values() for phrase in group], path, progress))
    results = {}
    for name, task_phrases in phrases.items():
        entries = [(index, phrase.allow_near_match, next(matches)) for index, phrase in enumerate(task_phrases)]
        leaked = {index: match for index, is_long, match in entries if match and is_long}
        short = {index: match for index, is_long, match in entries if not is_long}
        if entries:
            results[name] = Contamination(str(path), len(entries), leaked, short)
    return results


def has_min_words(text: str) -> bool:
    """Return whether `text` has `MIN_WORDS` words. In a script without spaces, two characters count as one word.

    >>> has_min_words("One, two, three, four, five, six, seven."), has_min_words("今天天气很好我们去公园")
    (False, False)
    """
    return len(HashedText(text)) - len(UNSPACED_SCRIPT.findall(text)) // 2 >= MIN_WORDS


def get_item_texts(items: Iterable[Row]) -> list[str]:
    """Return the text to search for, per item."""
    return [_insert_answer(_get_question(item), get_reference_answer(item), item.get("choices")) for item in items]


def get_question_texts(questions: Sequence[Row]) -> list[str]:
    """Like `get_item_texts`, for `Task.questions()`. Strips the template and the few-shot examples from the prompts."""
    prompts = _strip_template([str(question.get("prompt", "")) for question in questions])
    # Few-shot examples are separate paragraphs before every question.
    has_examples = all("\n\n" in prompt.strip() for prompt in prompts)
    texts = []
    for question, prompt in zip(questions, prompts, strict=True):
        answer = get_reference_answer({key: value for key, value in question.items() if key != "prompt"})
        choices = question.get("choices")
        ending = _insert_answer(prompt.strip().rpartition("\n\n")[2], answer, choices)
        texts.append(ending if has_examples and has_min_words(ending) else _insert_answer(prompt, answer, choices))
    return texts


def _get_question(item: Row) -> str:
    if "messages" not in item:
        return get_prompt_text(item)
    return "\n".join(message["content"] for message in item["messages"] if message["role"] != "system")


def _insert_answer(question: str, answer: str, choices: object) -> str:
    """Fill the blank of a cloze item with `answer`, or append `answer` to any other question."""
    cloze = find_cloze(question, list(map(str, choices))) if isinstance(choices, list) else None
    return cloze.fill(answer) if cloze else "".join(join_context_and_answer(question, answer))


def _strip_template(prompts: list[str]) -> list[str]:
    r"""Remove the common prefix and suffix of `prompts`, at word boundaries.

    >>> _strip_template([f"Solve this: {n}5 and {n}5\nAnswer:" for n in range(5)])[3]
    '35 and 35'
    """
    if len(set(prompts)) < MIN_TEMPLATE_PROMPTS:
        return prompts
    for _ in range(2):  # Each pass reverses the prompts, so the second pass strips the suffix.
        prefix = re.match(r".*[\s:]|", os.path.commonprefix(prompts), re.DOTALL)  # noqa: RUF071
        prompts = [prompt[prefix.end() if prefix else 0 :][::-1] for prompt in prompts]
    return prompts
