"""`check_items`: validates benchmark items without a model (contamination, duplicates, answer bias, invalid probes)."""

import math
import unicodedata
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from scipy.special import bdtrc

from evalcallbacks.audit.contamination.items import MIN_WORDS, Contamination, get_item_texts, search_training_text
from evalcallbacks.audit.contamination.search import Match, ProgressCallback
from evalcallbacks.data.choices import AnswerFormat
from evalcallbacks.data.fields import EXPECTATION_FIELDS, Fields
from evalcallbacks.data.items import load_numbered_items
from evalcallbacks.data.layouts import describe_context_ambiguity
from evalcallbacks.data.readers.rows import Source
from evalcallbacks.errors import format_value
from evalcallbacks.schema import Row
from evalcallbacks.stats.intervals import compute_minimum_detectable_effect
from evalcallbacks.tasks.matching.matcher import Matcher
from evalcallbacks.tasks.prompts import get_prompt_text

#: The probability of reporting answer bias for an unbiased benchmark.
FALSE_POSITIVE_RATE = 0.01
#: Answer bias is reported only if it exceeds chance accuracy by this much, however significant it is.
MIN_BIAS = 0.03
#: With fewer items, the confidence interval of a type has a half-width above 0.2.
MIN_ITEMS_PER_TYPE = 20


@dataclass(frozen=True)
class ItemFinding:
    """A flaw, which invalidates scores, or an informational note. `remarks` is keyed by affected item index."""

    kind: str
    summary: str
    is_flaw: bool = True
    remarks: dict[int, str] = field(default_factory=dict)


@dataclass(frozen=True)
class ItemAudit:
    """The `findings` for `items`. `row_numbers` holds the 1-based row of each item in its source file."""

    items: Sequence[Row]
    row_numbers: Sequence[int]
    findings: list[ItemFinding]

    @property
    def flaws(self) -> list[ItemFinding]:
        return [finding for finding in self.findings if finding.is_flaw]

    @property
    def clean(self) -> list[Row]:
        """The items that no flaw affects."""
        flawed_indices = {index for flaw in self.flaws for index in flaw.remarks}
        return [item for index, item in enumerate(self.items) if index not in flawed_indices]

    def list_items(self, finding: ItemFinding) -> list[Row]:
        """Return the row number, id and remark of each item that `finding` affects."""
        remarks = sorted(finding.remarks.items())
        return [{"row": self.row_numbers[i], "id": self.items[i].get("id"), "remark": text} for i, text in remarks]

    def to_dict(self) -> Row:
        """Return the output of `check --json`."""
        findings = [
            {"kind": entry.kind, "flaw": entry.is_flaw, "summary": entry.summary, "items": self.list_items(entry)}
            for entry in self.findings
        ]
        return {"items": len(self.items), "clean": len(self.clean), "findings": findings}


def check_items(
    items: Source,
    train: str | Path | None = None,
    *,
    fields: Fields | None = None,
    answer_format: AnswerFormat | None = None,
    progress: ProgressCallback = None,
) -> ItemAudit:
    """Validate multiple-choice items or probes, and search the training text for them.

    Args:
        items: The path of an item file, or the items as mappings.
        train: The file or directory of the training text. None skips the contamination search.
        fields: Maps this package's field names to those of the source.
        answer_format: How to interpret `answer`. By default it is detected from the items.
        progress: Called with the number of characters searched since the previous call.
    """
    loaded, row_numbers = load_numbered_items(items, fields=fields, answer_format=answer_format)
    ambiguity = describe_context_ambiguity(loaded, fields)
    findings = [ItemFinding("ambiguous_context", ambiguity)] if ambiguity else []
    if train is None:
        findings.append(ItemFinding("overlap", "Contamination was not checked: `train` is not set.", is_flaw=False))
    else:
        findings += describe_contamination(search_training_text({"": get_item_texts(loaded)}, train, progress)[""])
    findings += _find_duplicates(loaded, row_numbers)
    if _has_choices(loaded[0]):
        findings += [*_find_repeated_choices(loaded), *_find_answer_bias(loaded)]
    else:
        findings += _find_invalid_probes(loaded)
    return ItemAudit(loaded, row_numbers, [*findings, *_check_types(loaded), _describe_detectable_effect(loaded)])


def describe_contamination(result: Contamination) -> Iterator[ItemFinding]:
    """Yield the `overlap` finding, and the `short` finding if there are short items."""
    leaked = {index: _format_match(match) for index, match in result.leaked.items()}
    counts = f" ({result.exact_count:,} exact, {len(leaked) - result.exact_count:,} near)" if leaked else ""
    summary = f"Items with a match in {result.corpus_path}: {len(leaked):,} of {result.item_count:,}{counts}."
    yield ItemFinding("overlap", summary, bool(leaked), leaked)
    if result.short:
        short = {index: _format_match(match) for index, match in result.short.items() if match}
        summary = f"Items under {MIN_WORDS} words, which can match by chance: {len(result.short):,}."
        yield ItemFinding("short", f"{summary} With an exact match: {len(short):,}.", is_flaw=False, remarks=short)


def _format_match(match: Match) -> str:
    return f"{'exact' if match.exact else 'near'} match in {match.file}, line {match.line}"


def _has_choices(item: Row) -> bool:
    return "prompt" not in item and "choices" in item


def _report_items(kind: str, label: str, remarks: dict[int, str], *, is_flaw: bool = True) -> list[ItemFinding]:
    return [ItemFinding(kind, f"{label}: {len(remarks):,}.", is_flaw, remarks)] if remarks else []


def _normalize_text(text: str) -> str:
    """Fold case and whitespace. Only final punctuation is removed, so that `2+2` differs from `2-2`."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(".?!。 ")


def _find_duplicates(items: Sequence[Row], row_numbers: Sequence[int]) -> Iterator[ItemFinding]:
    groups: dict[Hashable, list[int]] = {}
    for index, item in enumerate(items):
        turns = [turn["content"] for turn in item["messages"]] if "messages" in item else [get_prompt_text(item)]
        choices = frozenset(map(_normalize_text, item["choices"])) if _has_choices(item) else None
        groups.setdefault((*map(_normalize_text, turns), choices), []).append(index)
    duplicates: dict[int, str] = {}
    conflicts: dict[int, str] = {}
    for first, *others in (indices for indices in groups.values() if len(indices) > 1):
        remarks = dict.fromkeys(others, f"same question as row {row_numbers[first]:,}")
        answers = (_normalize_text(items[index]["choices"][items[index]["answer"]]) for index in (first, *others))
        if _has_choices(items[first]) and len(set(answers)) > 1:
            conflicts |= {first: f"same question as row {row_numbers[others[0]]:,}"} | remarks
        else:
            duplicates |= remarks
    yield from _report_items("duplicates", "Duplicates of an earlier item", duplicates)
    yield from _report_items("conflicts", "Items with the same question and different answers", conflicts)


def _find_repeated_choices(items: Sequence[Row]) -> list[ItemFinding]:
    remarks = {}
    for index, item in enumerate(items):
        choices = [" ".join(unicodedata.normalize("NFC", choice).split()) for choice in item["choices"]]
        if len(set(choices)) < len(choices):
            remarks[index] = f"choice {format_value(max(choices, key=choices.count))} occurs more than once"
    return _report_items("repeated_choices", "Items with a repeated choice", remarks)


def _find_answer_bias(items: Sequence[Row]) -> Iterator[ItemFinding]:
    """Yield a finding for each heuristic that ignores the question and scores significantly above chance."""
    choice_lengths = [[len(choice.strip()) for choice in item["choices"]] for item in items]

    def count_correct(select: Callable[[list[int]], int]) -> float:
        pairs = zip(choice_lengths, items, strict=True)
        return sum((sizes[item["answer"]] == select(sizes)) / sizes.count(select(sizes)) for sizes, item in pairs)

    position, position_count = Counter(item["answer"] for item in items).most_common(1)[0]
    length_hint = "Use distractors of the same length as the correct choice."
    position_hint = "A model that sees the choices can exploit this: shuffle them."
    heuristics = [
        ("length", "the longest choice", count_correct(max), length_hint),
        ("length", "the shortest choice", count_correct(min), length_hint),
        ("position", f"the choice at index {position}", position_count, position_hint),
    ]
    chance = sum(1 / len(lengths) for lengths in choice_lengths) / len(items)
    significance_level = FALSE_POSITIVE_RATE / (2 + max(map(len, choice_lengths)))  # Bonferroni correction.
    for kind, name, correct_count, hint in heuristics:
        score = correct_count / len(items)
        p_value = bdtrc(math.floor(correct_count + 1e-9) - 1, len(items), chance)
        if score >= chance + MIN_BIAS and p_value < significance_level:
            yield ItemFinding(kind, f"Always selecting {name} scores {score:.3f}, where chance is {chance:.3f}. {hint}")


def _find_invalid_probes(items: Sequence[Row]) -> Iterator[ItemFinding]:
    if all(item.keys().isdisjoint(EXPECTATION_FIELDS) for item in items):
        yield ItemFinding("no_expectation", "No item has an expectation: use a `check` or a judge.", is_flaw=False)
        return
    labels = {
        "own_prompt": "Probes that pass if the completion repeats the prompt",
        "empty_passes": "Probes that pass with an empty completion",
        "reference_fails": "Probes whose reference fails",
        "no_expectation": "Probes without an expectation",
    }
    remarks: dict[str, dict[int, str]] = {kind: {} for kind in labels}
    for index, item in enumerate(items):
        if item.keys().isdisjoint(EXPECTATION_FIELDS):
            remarks["no_expectation"][index] = format_value(get_prompt_text(item))
            continue
        matcher = Matcher(item)
        if matcher(""):
            remarks["empty_passes"][index] = format_value(item["expect_regex"])
        elif matcher(get_prompt_text(item)):
            remarks["own_prompt"][index] = format_value(get_prompt_text(item))
        if "reference" in item and not matcher(item["reference"]):
            remarks["reference_fails"][index] = format_value(item["reference"])
    for kind, label in labels.items():
        yield from _report_items(kind, label, remarks[kind])


def _check_types(items: Sequence[Row]) -> Iterator[ItemFinding]:
    counts = Counter(item["type"] for item in items if "type" in item).most_common()[::-1]
    if not counts:
        yield ItemFinding("missing_types", "No item has a `type`, so there are no per-type scores.", is_flaw=False)
        return
    untyped = {index: format_value(get_prompt_text(item)) for index, item in enumerate(items) if "type" not in item}
    yield from _report_items("missing_types", "Items without a `type` (in the total only)", untyped, is_flaw=False)
    if small := [f"{format_value(name)} ({count})" for name, count in counts if count < MIN_ITEMS_PER_TYPE]:
        names = ", ".join(small[:10]) + (f" and {len(small) - 10:,} more" if len(small) > 10 else "")
        summary = f"Types with under {MIN_ITEMS_PER_TYPE} items, too few for a per-type score: {names}."
        yield ItemFinding("thin_types", summary, is_flaw=False)


def _describe_detectable_effect(items: Sequence[Row]) -> ItemFinding:
    group_count = len({item.get("group", index) for index, item in enumerate(items)})
    summary = f"Minimum detectable difference between checkpoints: {compute_minimum_detectable_effect(len(items)):.3f}"
    if 1 < group_count < len(items):
        effect = compute_minimum_detectable_effect(group_count)
        summary += f", or {effect:.3f} if the items within each of the {group_count:,} groups are fully correlated"
    return ItemFinding("smallest_difference", f"{summary}.", is_flaw=False)
