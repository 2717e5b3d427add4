"""Compresses every item's answer at every step, so that a page can hold a million and decompress only those shown."""

import base64
import zlib

import orjson

from evalcallbacks.reports.items import (
    get_completions,
    get_expected_text,
    get_item_scores,
    get_pass_flags,
    get_prompt_text,
)
from evalcallbacks.schema import Result, Row
from evalcallbacks.utils.text import escape_control_characters

#: Answers are compressed per step in blocks of this many items, for random access by step and by item.
BLOCK_SIZE = 500
#: The size limit of one task's answers, which keeps the browser responsive. Above it, evenly spaced steps are omitted.
MAX_BYTES = 64_000_000


class ItemPack:
    """The compressed item data of one task, for at most `evaluation_count` results."""

    def __init__(self, evaluation_count: int) -> None:
        self._bytes_per_step = MAX_BYTES / evaluation_count
        self._byte_count = 0
        self.steps: list[int] = []
        self._scores: list[str] = []
        self._answers: list[list[str]] = []
        self._latest: Result | None = None

    def add(self, step: int, result: Result) -> None:
        """Add a result. Results must be added in step order."""
        if not result.items:
            return
        answers = _compress_answers(result) if self._byte_count <= self._bytes_per_step * len(self.steps) else []
        self._byte_count += sum(map(len, answers))
        self.steps.append(step)
        self._scores.append(_compress(get_item_scores(result).astype("<f4").tobytes()))
        self._answers.append(answers)
        self._latest = result

    def to_dict(self) -> Row | None:
        """Return the data that templates/items.js reads, or None if the task has no items."""
        if (result := self._latest) is None:
            return None
        questions = [*result.questions, *[{}] * (len(result.items) - len(result.questions))]
        serialized = [
            _serialize_question(question, row, index)
            for index, (question, row) in enumerate(zip(questions, result.items, strict=False))
        ]
        return {
            "steps": self.steps,
            "block": BLOCK_SIZE,
            "questions": _compress(orjson.dumps(serialized)),
            "scores": self._scores,
            "answers": [*self._answers[:-1], self._answers[-1] or _compress_answers(result)],
        }


def _serialize_question(question: Row, row: Row, index: int) -> Row:
    return {
        "prompt": _escape_text(get_prompt_text(question, row, index)),
        "expected": _escape_text(get_expected_text(question)),
        "choices": [_escape_text(choice) for choice in question.get("choices") or ()],
        "type": "" if row.get("type") is None else _escape_text(row["type"]),
    }


def _compress_answers(result: Result) -> list[str]:
    answers = [_serialize_answer(row) for row in result.items]
    return [
        _compress(orjson.dumps(answers[start : start + BLOCK_SIZE])) for start in range(0, len(answers), BLOCK_SIZE)
    ]


def _serialize_answer(row: Row) -> object:
    """Return a choice index, None for a tie, or a pair of completions and pass flags."""
    prediction = row.get("prediction", "")
    if prediction is None or isinstance(prediction, int):
        return prediction
    texts = get_completions(row) or ([str(prediction)] if prediction else [])
    return texts if "".join(texts).isprintable() else [_escape_text(text) for text in texts], get_pass_flags(row)


def _escape_text(value: object) -> str:
    return escape_control_characters(value, keep_lines=True)


def _compress(content: bytes) -> str:
    return base64.b64encode(zlib.compress(content, level=1)).decode()
