"""Seeded sampling of items and few-shot examples, without the global random number generator."""

import random
from collections.abc import Sequence
from itertools import islice
from typing import Any

from evalcallbacks.errors import SetupError, validate_int
from evalcallbacks.schema import Row


def sample_indices(groups: Sequence[Any], limit: int | None, seed: int) -> list[int]:
    """Return the sorted indices of at most `limit` items. No group is split, and each None is a group of one."""
    if limit is not None:
        validate_int("limit", limit, 1)
    if limit is None or limit >= len(groups):
        return list(range(len(groups)))
    indices_by_group: dict[Any, list[int]] = {}
    for index, group in enumerate(groups):
        indices_by_group.setdefault((index,) if group is None else group, []).append(index)
    clusters = list(indices_by_group.values())
    random.Random(f"limit {seed}").shuffle(clusters)
    selected: list[int] = []
    for cluster in clusters:
        if len(selected) + len(cluster) <= limit:
            selected += cluster
    if not selected:
        raise SetupError(f"limit is {limit}, but the smallest group has {min(map(len, clusters))} items. Increase it.")
    return sorted(selected)


def sample_examples(items: list[Row], pool: list[Row], shots: int, seed: int, exclude_group: bool) -> list[list[Row]]:
    """Return `shots` examples from `pool` per item, never the item itself or, with `exclude_group`, its group.

    Items get the same examples wherever possible, so that their prompts share a prefix.
    """
    order = list(range(len(pool)))
    random.Random(f"shots {seed}").shuffle(order)
    examples = []
    for item in items:
        candidates = (index for index in order if not _leaks_answer(pool[index], item, exclude_group))
        selected = sorted(islice(candidates, shots))
        if len(selected) < shots:
            raise SetupError(
                f"shots is {shots}, but only {len(selected)} examples have an answer and differ from the item "
                "and its group. Decrease shots, or pass more `examples`."
            )
        examples.append([pool[index] for index in selected])
    return examples


def _leaks_answer(example: Row, item: Row, exclude_group: bool) -> bool:
    if exclude_group and "group" in item and example.get("group") == item["group"]:
        return True
    if any(example.get(field) != item.get(field) for field in ("context", "prompt", "messages")):
        return False
    return "choices" not in item or sorted(example["choices"]) == sorted(item["choices"])
