"""Infers the roles of columns that `fields` does not map, and rejects ambiguous layouts."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from evalcallbacks.data.fields import Fields, get_known_columns, is_blank
from evalcallbacks.data.readers.headerless import get_index_names
from evalcallbacks.errors import RowErrors, SetupError, format_value
from evalcallbacks.schema import Row
from evalcallbacks.utils.text import normalize_column_name

#: A question, two choices and an answer.
_MIN_POSITIONAL_COLUMN_COUNT = 4
#: With this many items per choice, each choice is almost certainly the answer at least once.
_MIN_ITEMS_PER_CHOICE = 10
_SAMPLE_SIZE = 200
_PASSAGE_NAME = re.compile(
    r"(?:\w+_)?(?:premise|passage|paragraph|article|story|scenario|background|context)(?:_text)?"
    r"|sentence|text|ctx|input|stem"
)
_CHOICES_NAME = re.compile(r"(?:\w+_)?(?:choice|option|ending|distractor|candidate|alternative)s?(?:_?\w)?")
_ACCOUNTING_NEGATIVE = re.compile(r"\([$€£]?\d+(?:,\d{3})*(?:\.\d+)?\)|\d[\d.,]*-")
_DECIMAL_COMMA = re.compile(r"-?[\d.]*\d,(?:\d{1,2}|\d{4,})")
_DECIMAL_OR_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")
_TOTAL_LABEL = re.compile(r"(?:grand )?totals?:?|sum:?", re.IGNORECASE)


def infer_positional_fields(rows: Sequence[Any], source: str) -> Fields | None:
    """Return `fields` for headerless rows in MMLU's layout (question, choices, answer), or None if they have names."""
    if not rows or not isinstance(rows[0], Mapping):
        return None
    names = get_index_names(len(rows[0]))
    if not names or [str(key) for key in rows[0]] != names:
        return None
    table = [[str(cell).strip() for cell in row.values()] for row in rows[:_SAMPLE_SIZE] if isinstance(row, Mapping)]
    answers = {str([*row.values()][-1]).strip().lower() for row in rows if isinstance(row, Mapping) and row}
    if conflict := _find_layout_conflict([cells for cells in table if len(cells) == len(names)], len(answers)):
        raise SetupError(
            f"{source} has no header, and {conflict}. Add a header row, or map the column indices with `fields`, "
            """such as {"context": "0", "choices": ["1", "2"], "answer": "3"} or {"prompt": "0", "answer": "1"}."""
        )
    return lambda row: _map_positions(list(row.values()))


def _map_positions(cells: list[Any]) -> Row:
    context, *choices, answer = cells
    return {"context": context, "answer": answer} | {f"choice_{index}": cell for index, cell in enumerate(choices)}


def _find_layout_conflict(table: list[list[str]], answer_count: int) -> str | None:
    """Return the evidence that the columns are not question, choices and answer."""
    choice_count = len(table[0]) - 2
    if len(table[0]) < _MIN_POSITIONAL_COLUMN_COUNT:
        return "too few columns for a question, choices and an answer"
    if len(table) == 1:
        return None
    first, second, third, *_ = zip(*table, strict=True)
    if answer_count < choice_count and len(table) >= _MIN_ITEMS_PER_CHOICE * choice_count:
        return f"its {answer_count} distinct answers do not fit {choice_count} columns of choices"
    is_identifier = all(re.fullmatch(r"[A-Za-z\d_/-]*", cell) for cell in first) and all(" " in cell for cell in second)
    if is_identifier or 2 * sum(cell.endswith(("?", "\uff1f")) for cell in second) > len(table):
        return "its second column may be the question"
    if len(table) > 2 and _is_categorical(second) and len(set(third)) > len(set(second)):
        return "its second column may be a category, not a choice"
    return None


def _is_categorical(values: Sequence[str]) -> bool:
    distinct = set(values)
    is_short = all(len(value.split()) <= 2 and value.isascii() and value[-1:].isalpha() for value in distinct)
    return is_short and len(distinct) <= max(2, len(values) // 10)


def describe_context_ambiguity(items: Sequence[Row], fields: Fields | None) -> str | None:
    """Return an error message if `question` became the items' text although another column may contain it.

    Applies only without a template, which defines the model input.
    """
    if callable(fields) or {"context", "prompt", "question"} & set(map(normalize_column_name, fields or ())):
        return None
    sample = items[:_SAMPLE_SIZE]
    questions = [item.get("prompt", item.get("context")) for item in sample]
    pairs = zip(sample, questions, strict=True)
    if any("question" not in item or str(item["question"]).strip() != str(text).strip() for item, text in pairs):
        return None
    is_categorical = _is_categorical([str(question).strip() for question in questions])
    mapped_names = set(map(normalize_column_name, get_known_columns(fields)))
    names = dict.fromkeys(name for item in sample for name in item)
    for name in (name for name in names if normalize_column_name(name) not in mapped_names):
        texts = [
            (item[name].strip(), str(item["question"]))
            for item in sample
            if isinstance(item.get(name), str) and not is_blank(item[name])
        ]
        adds_text = any(text not in question for text, question in texts)
        is_passage = adds_text and _PASSAGE_NAME.fullmatch(normalize_column_name(name))
        sentences = {text for text, _ in texts if len(text.split()) > 2 or text.endswith("。")}
        if is_passage or (is_categorical and 2 * len(sentences) > len(sample)):
            return (
                f'"question" is {format_value(questions[0])} and "{name}" is {format_value(texts[0][0])}, so the '
                f'model input is ambiguous. Pass template="{{{name}}}\\n{{question}}", or select one column with '
                f"""fields={{"{"prompt" if "prompt" in sample[0] else "context"}": "{name}"}}."""
            )
    return None


def get_cloze_sentence(item: Row) -> str | None:
    """Return WinoGrande's `sentence`, which has a blank for the choices to fill."""
    sentence = next((value for name, value in item.items() if normalize_column_name(name) == "sentence"), None)
    return sentence if isinstance(sentence, str) and "_" in sentence else None


def has_choice_like_columns(item: Row) -> bool:
    """Return whether `answer` may select among other columns, such as `options`, or `sol1` and `sol2`."""
    names = {normalize_column_name(name) for name, value in item.items() if not is_blank(value)}
    siblings = {name[:-1] + {"1": "2", "a": "b"}[name[-1]] for name in names if name.endswith(("1", "a"))}
    return any(map(_CHOICES_NAME.fullmatch, names)) or not siblings.isdisjoint(names)


def validate_spreadsheet_answers(items_by_row: Mapping[int, Row], errors: RowErrors) -> None:
    """Add each row whose `expect_answer` is a total, or an ambiguous number, to `errors`."""
    answers = {row: item["expect_answer"] for row, item in items_by_row.items() if "expect_answer" in item}
    texts = {row: answer for row, answer in answers.items() if isinstance(answer, str)}
    comma_row = next((row for row, text in texts.items() if _DECIMAL_COMMA.fullmatch(text)), None)
    for row, text in texts.items():
        if _ACCOUNTING_NEGATIVE.fullmatch(text):
            errors.add(row, f"the answer {format_value(text)} may be negative. Use a leading minus sign or no sign.")
        elif comma_row is not None and _DECIMAL_OR_THOUSANDS.fullmatch(text):
            errors.add(
                row,
                f"the answer {format_value(text)} is ambiguous, because row {comma_row} has a decimal comma. "
                "Write the answers with a decimal point and no thousands separator.",
            )
        elif _TOTAL_LABEL.fullmatch(items_by_row[row].get("prompt", "").strip()) and re.search(r"\d", text):
            errors.add(row, "the row is a total, not an item. Delete it.")
