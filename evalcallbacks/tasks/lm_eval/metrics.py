"""Converts lm-eval's metrics to per-item scores whose mean is the value that lm-eval reports."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
from scipy.special import stdtrit

from evalcallbacks.schema import Metric, Row
from evalcallbacks.tasks.item_task import BITS_PER_BYTE, BITS_PER_NAT
from evalcallbacks.tasks.lm_eval.loader import get_filter_names
from evalcallbacks.tasks.lm_eval.requests import Response
from evalcallbacks.tasks.lm_eval.subtask import Item, Subtask, has_nan

Aggregation = Callable[[list[Any]], float]

JACKKNIFE_BLOCK_COUNT = 20
_ACCURACY_METRICS = {"acc", "acc_norm", "acc_bytes", "acc_mutual_info"}
_WEIGHTED_AGGREGATIONS = ("weighted_perplexity", "bits_per_byte")


def define_metrics(subtasks: list[Subtask], macro_metrics: set[str]) -> dict[str, Metric]:
    """Return the metrics of `subtasks` by name, in lm-eval's order. `macro_metrics` weight all subtasks equally."""
    items = [item for subtask in subtasks for item in subtask.items]
    is_multiple_choice = all(item.choices and item.answer is not None for item in items)
    chance = sum(1 / len(item.choices or ()) for item in items) / len(items) if is_multiple_choice else None
    metrics: dict[str, Metric] = {}
    for subtask in subtasks:
        for name, key, _, aggregation in _iterate_metrics(subtask):
            aggregation_name = _get_aggregation_name(aggregation)
            metric = Metric(
                name,
                higher_is_better=subtask.task.higher_is_better().get(key) is not False,
                weight=f"{name}_weight" if aggregation_name in _WEIGHTED_AGGREGATIONS else None,
                geometric=aggregation_name in ("perplexity", "weighted_perplexity"),
                max_missing=1.0 if aggregation_name == "nanmean" else 0.0,
            )
            if key in macro_metrics and metric.weight is None:
                metric = replace(metric, weight="weight")
            if key in _ACCURACY_METRICS and is_multiple_choice:
                metric = replace(metric, chance=chance)
            elif (key, subtask.task.OUTPUT_TYPE) in (("exact_match", "generate_until"), ("acc", "loglikelihood")):
                metric = replace(metric, chance=0.0)
            metrics.setdefault(name, metric)
    if is_multiple_choice:
        metrics.setdefault(BITS_PER_BYTE.name, BITS_PER_BYTE)
    return metrics


def grade_subtask(subtask: Subtask, responses: Iterator[Response], main_metric: str) -> list[Row]:
    """Return one row per item. Consumes the subtask's responses from the start of `responses`."""
    rows = [
        {"id": f"{subtask.name}/{item.document_index}"}
        | _build_output_row(item, list(islice(responses, len(item.instances))), main_metric)
        for item in subtask.items
    ]
    results_by_filter = subtask.process_results()
    nan_rows = [row for row, item in zip(rows, subtask.items, strict=True) if has_nan(item)]
    for name, key, filter_name, aggregation in _iterate_metrics(subtask):
        values = {index: result[key] for index, result in enumerate(results_by_filter[filter_name]) if key in result}
        scores = compute_item_scores(name, aggregation, list(values.values())) if values else []
        for index, score in zip(values, scores, strict=True):
            rows[index] |= score
        for row in nan_rows:
            row |= {name: math.nan, f"{name}_weight": 1}
    return rows


def compute_item_scores(name: str, aggregation: Aggregation, values: list[Any]) -> list[Row]:
    """Return one row per value, with the score under `name` and its weight if `aggregation` is weighted."""
    aggregation_name = _get_aggregation_name(aggregation)
    if aggregation_name in ("mean", "nanmean"):
        return [{name: float(value)} for value in values]
    if aggregation_name == "perplexity":
        return [{name: _exp_or_inf(-logprob)} for logprob in values]
    if aggregation_name in _WEIGHTED_AGGREGATIONS:
        convert = _exp_or_inf if aggregation_name == "weighted_perplexity" else BITS_PER_NAT.__mul__
        return [{name: convert(-logprob / max(size, 1)), f"{name}_weight": size} for logprob, size in values]
    return [{name: score} for score in compute_pseudo_values(aggregation, values)]


def compute_pseudo_values(aggregation: Aggregation, values: list[Any]) -> list[float]:
    """Return per-item jackknife pseudo-values for a corpus-level metric, such as F1 or BLEU.

    Their mean is the metric, and their variance gives the confidence interval of a delete-one-block jackknife.
    The blocks are fixed, so two evaluations can still be paired.
    """
    estimate = float(aggregation(values))
    count = len(values)
    block_count = min(JACKKNIFE_BLOCK_COUNT, count)
    if block_count < 2:
        return [estimate] * count
    subsets = ([value for i, value in enumerate(values) if i % block_count != block] for block in range(block_count))
    replicates = np.array([aggregation(subset) for subset in subsets])
    residuals = (block_count - 1) * (replicates.mean() - replicates.astype(float))[np.arange(count) % block_count]
    # The interval code assumes `count` independent items, but there are only `block_count` independent values.
    scale = math.sqrt((count - 1) / (block_count - 1)) * stdtrit(block_count - 1, 0.975) / stdtrit(count - 1, 0.975)
    return [float(score) for score in estimate + (residuals - residuals.mean()) * scale]


def _iterate_metrics(subtask: Subtask) -> Iterator[tuple[str, str, str, Aggregation]]:
    """Yield each metric's logged name, its key in lm-eval, its filter's name and its aggregation."""
    filter_names = get_filter_names(subtask.task)
    for filter_name in filter_names:
        for key, aggregation in subtask.task.aggregation().items():
            if _get_aggregation_name(aggregation) != "bypass_agg":
                yield key if len(filter_names) == 1 else f"{key}_{filter_name}", key, filter_name, aggregation


def _get_aggregation_name(aggregation: Aggregation) -> str:
    """Return the name of a built-in aggregation, or "". A task's own function of the same name may differ."""
    name = getattr(aggregation, "__name__", "")
    return name if name == "mean" or getattr(aggregation, "__module__", "") == "lm_eval.api.metrics" else ""


def _build_output_row(item: Item, responses: list[Response], main_metric: str) -> Row:
    row: Row = {"truncated": True} if any(response.truncated for response in responses) else {}
    if responses[0].cut_off is not None:
        row |= {"completions": responses[0].values, "cut_off": responses[0].cut_off}
    elif item.instances[0].request_type == "loglikelihood":
        row["logprobs"] = [response.values[0][0] for response in responses if response.cut_off is None]
    if item.choices and item.answer is not None:
        row["logprobs"] = logprobs = row["logprobs"][: len(item.choices)]  # acc_mutual_info scores each choice twice.
        byte_count = max(len(item.instances[item.answer].args[1].encode()), 1)
        row |= {"bits_per_byte": -logprobs[item.answer] * BITS_PER_NAT / byte_count, "bytes": byte_count}
        if main_metric == "acc_norm":
            logprobs = [logprob / max(len(text), 1) for logprob, text in zip(logprobs, item.choices, strict=True)]
        row["prediction"] = None if has_nan(item) else logprobs.index(max(logprobs))
    return row


def _exp_or_inf(value: float) -> float:
    return math.inf if value > 700 else math.exp(value)
