"""Builds the layout of TensorBoard's Custom Scalars tab."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensorboard.plugins.custom_scalar.layout_pb2 import Chart, Layout, MarginChartContent, MultilineChartContent

from evalcallbacks.reports.scalars import TYPES_PREFIX, get_band_tags, get_gain_tags
from evalcallbacks.schema import Metric

# A resumed run finds its categories in the stored layout by these titles.
SCORES_TITLE = "Scores, with 95% intervals and chance"
GAINS_TITLE = "Gain per doubling of the steps, against min_gain"
BY_TYPE_TITLE = "By type"
OTHER_METRICS_TITLE = "Other metrics"


def merge_layout(existing: bytes, definitions: Mapping[str, Sequence[Metric]], format_tag: Callable[..., str]) -> bytes:
    """Add the tasks' charts to the serialized layout `existing`, which other callbacks and the user share."""
    layout = Layout.FromString(existing)
    for task, metrics in definitions.items():
        main_tag = f"{task}/{metrics[0].name}"
        gain, low, high, threshold = map(format_tag, get_gain_tags(main_tag))
        _set_chart(layout, SCORES_TITLE, _build_metric_chart(main_tag, metrics[0], format_tag))
        _set_chart(layout, GAINS_TITLE, _build_margin_chart(format_tag(main_tag), (gain, low, high), threshold))
        # A multiline chart takes regular expressions, whereas a margin chart takes literal tags.
        types = MultilineChartContent(tag=[re.escape(format_tag(f"{TYPES_PREFIX}{task}/")) + ".*"])
        _set_chart(layout, BY_TYPE_TITLE, Chart(title=format_tag(main_tag), multiline=types))
        for metric in metrics[1:]:
            _set_chart(layout, OTHER_METRICS_TITLE, _build_metric_chart(f"{task}/{metric.name}", metric, format_tag))
    return bytes(layout.SerializeToString())


def _build_metric_chart(tag: str, metric: Metric, format_tag: Callable[[str], str]) -> Any:
    value, low, high, chance = map(format_tag, [tag, *get_band_tags(tag)])
    return _build_margin_chart(value, (value, low, high), None if metric.chance is None else chance)


def _build_margin_chart(title: str, band_tags: tuple[str, str, str], reference_tag: str | None) -> Any:
    bands = [band_tags] if reference_tag is None else [band_tags, (reference_tag,) * 3]
    series = [MarginChartContent.Series(value=value, lower=low, upper=high) for value, low, high in bands]
    return Chart(title=title, margin=MarginChartContent(series=series))


def _set_chart(layout: Any, title: str, chart: Any) -> None:
    """Add `chart` to the category named `title`, replacing any chart with the same title."""
    category = next((category for category in layout.category if category.title == title), None)
    category = category or layout.category.add(title=title, closed=title in (BY_TYPE_TITLE, OTHER_METRICS_TITLE))
    if existing := next((other for other in category.chart if other.title == chart.title), None):
        existing.CopyFrom(chart)
    else:
        category.chart.insert(0, chart)  # TensorBoard displays a category's charts in reverse order.
