"""Renders a report as one self-contained HTML page from the files in templates/."""

from collections.abc import Sequence
from importlib.resources import files
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from evalcallbacks.reports.items import MAX_TYPES, sort_types_by_score
from evalcallbacks.reports.report import Report, TaskHistory
from evalcallbacks.reports.terminal import format_estimate
from evalcallbacks.schema import UNMEASURED, Estimate, Row
from evalcallbacks.stats.saturation.curve import Curve
from evalcallbacks.store.serialization import to_strict_json
from evalcallbacks.utils.text import escape_control_characters, truncate_text

_EXCLUDED_METADATA_KEYS = ("stop_reason", "contamination")


class GateRow(NamedTuple):
    """A row of the release checklist. The last row is the overall outcome.

    The statuses "pass", "undecided" and "fail" are colored. `remedy` is the command for a missing measurement.
    """

    name: str
    status: str
    text: str
    remedy: str = ""
    required: bool = True


def render_page(report: Report, checklist: Sequence[GateRow] = ()) -> str:
    """Render the report and the release checklist as HTML, escaping all untrusted text."""
    environment = Environment(
        loader=PackageLoader("evalcallbacks.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda value: value if isinstance(value, Markup) else escape_control_characters(value),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("report.html").render(
        report=report,
        checklist=checklist,
        metadata=_flatten_metadata(
            {name: value for name, value in report.facts.items() if name not in _EXCLUDED_METADATA_KEYS}
        ),
        curves=_to_script_json([_serialize_history(report, history) for history in report.histories]),
        items={
            index: _to_script_json(items)
            for index, history in enumerate(report.histories)
            if history.items and (items := history.items.to_dict())
        },
        read_asset=lambda name: Markup(files("evalcallbacks.reports").joinpath("templates", name).read_text("utf-8")),
        format_estimate=format_estimate,
        get_displayed_types=_get_displayed_types,
    )


def _to_script_json(data: object) -> Markup:
    """Serialize to JSON that cannot close the enclosing script element."""
    return Markup(to_strict_json(data).replace("<", "\\u003c"))


def _flatten_metadata(metadata: Row, prefix: str = "") -> dict[str, str]:
    """Flatten nested run metadata, such as the hyperparameters, to dotted keys and truncated strings."""
    flat: dict[str, str] = {}
    for name, value in metadata.items():
        if isinstance(value, dict):
            flat |= _flatten_metadata(value, "" if name == "hyperparameters" else f"{prefix}{name}.")
        elif value is not None:
            flat[prefix + name] = truncate_text(str(value), 200)
    return flat


def _get_displayed_types(history: TaskHistory) -> list[tuple[str, Estimate]]:
    return sort_types_by_score(history.latest)[:MAX_TYPES] if history.latest else []


def _serialize_history(report: Report, history: TaskHistory) -> Row:
    steps = history.curve.steps
    types = [history.types[item_type] for item_type, _ in _get_displayed_types(history)]
    return {
        "name": escape_control_characters(history.name),
        "curves": [_serialize_curve(report, curve) for curve in history.curves.values()],
        "types": [[scores.get(step, UNMEASURED).value for step in steps] for scores in types],
    }


def _serialize_curve(report: Report, curve: Curve) -> Row:
    verdict = report.get_verdict(curve)
    return {
        "steps": curve.steps,
        "estimates": curve.estimates,
        "labels": [format_estimate(estimate) for estimate in curve.estimates],
        "chance": curve.metric.chance,
        "bounds": curve.metric.bounds,
        "higherIsBetter": curve.metric.higher_is_better,
        "fitted": verdict.fitted,
        "since": verdict.since,
        "state": verdict.state,
        "sentence": verdict.sentence(),
    }
