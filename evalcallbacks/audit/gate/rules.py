"""Evaluates one rule against a measurement and, for relative thresholds, the baseline's measurement."""

import math
from dataclasses import dataclass, replace

from evalcallbacks.audit.gate.config import Rule
from evalcallbacks.audit.gate.measurements import PERPLEXITY_GAP, Measurement
from evalcallbacks.audit.gate.thresholds import (
    Status,
    divide_estimates,
    get_worst_status,
    subtract_estimates,
    validate_thresholds,
)
from evalcallbacks.reports.comparison import compute_difference
from evalcallbacks.reports.terminal import format_estimate
from evalcallbacks.schema import UNMEASURED, Estimate, Result, Row
from evalcallbacks.store.comparability import describe_length_mismatch, get_differing_keys
from evalcallbacks.store.run_store import serialize_estimates


@dataclass(frozen=True)
class CheckResult:
    """The outcome of one check. `change` is the score minus the baseline's. `command` obtains the missing data."""

    name: str
    status: Status
    required: bool
    estimate: Estimate = UNMEASURED
    threshold: str = ""
    baseline: Estimate = UNMEASURED
    change: Estimate = UNMEASURED
    note: str = ""
    command: str = ""

    def format_details(self) -> str:
        """Return the estimate, the change, the threshold and the note as one line."""
        parts = []
        if not math.isnan(self.estimate.value):
            is_exact = self.estimate.low == self.estimate.high
            parts.append(f"{self.estimate.value:.3g}" if is_exact else format_estimate(self.estimate))
        if not math.isnan(self.change.value):
            parts.append(f"{format_estimate(self.change, signed=True)} vs. baseline")
        return "; ".join(filter(None, [*parts, self.threshold and f"needs {self.threshold}", self.note]))

    def to_dict(self) -> Row:
        """Return the check's entry in `gate --json`."""
        header = {"name": self.name, "status": self.status, "required": self.required, "threshold": self.threshold}
        estimates = serialize_estimates({"estimate": self.estimate, "baseline": self.baseline, "change": self.change})
        return {**header, **estimates, "note": self.note, "command": self.command}


def evaluate_rule(name: str, rule: Rule, current: Measurement, baseline: Measurement | None) -> CheckResult:
    """Evaluate `rule`. Raise `GateConfigError` if its thresholds are invalid for the metric."""
    if current.metric is not None:
        validate_thresholds(rule.thresholds, current.metric)
    reference = change = UNMEASURED
    notes = [current.note]
    command = current.command
    if baseline is not None and not math.isnan(current.estimate.value):
        if mismatch := _describe_mismatch(baseline, current):
            notes.append(mismatch)
            command = baseline.command
        else:
            reference = baseline.estimate
            change = _compute_change(baseline, current)
    status = get_worst_status(bound.get_status(current.estimate, reference, change) for bound in rule.thresholds)
    # More ratings narrow an interval, but evaluating the same items again does not.
    if not (status == "not measured" or (status == "undecided" and not current.results)):
        command = ""
    threshold = " and ".join(map(str, rule.thresholds))
    note = "; ".join(filter(None, notes))
    return CheckResult(name, status, rule.required, current.estimate, threshold, reference, change, note, command)


def _describe_mismatch(baseline: Measurement, current: Measurement) -> str | None:
    """Return why the measurements are not comparable, or None if they are."""
    if math.isnan(baseline.estimate.value):
        return f"not measured in the baseline: {baseline.note}"
    keys: set[str] = set()
    metric_name = None if current.metric is None else current.metric.name
    for old, new in zip(baseline.results, current.results, strict=True):
        keys.update(get_differing_keys(old.fingerprint, new.fingerprint, metric_name))
        if mismatch := describe_length_mismatch(old, new):
            keys = keys - {"windows", "max_length"} | {f"sequence length ({mismatch})"}
    return f"the baseline's task differs in {', '.join(sorted(keys))}" if keys else None


def _compute_change(baseline: Measurement, current: Measurement) -> Estimate:
    """Return `current - baseline`, paired by item where possible, which gives a much narrower interval."""
    if current.metric is None or not current.results:
        return subtract_estimates(current.estimate, baseline.estimate)
    pairs = list(zip(baseline.results, current.results, strict=True))
    if current.metric is not PERPLEXITY_GAP:
        return _compute_paired_change(*pairs[0], current.metric.name, current.item_type)
    factors = []  # New over old perplexity, for the numerator and the denominator of the gap.
    for old, new in pairs:
        change = _compute_paired_change(old, new, "perplexity")
        factors.append(Estimate(*(1 + value / old.metrics["perplexity"].value for value in change)))
    return Estimate(*(baseline.estimate.value * (factor - 1) for factor in divide_estimates(*factors)))


def _compute_paired_change(old: Result, new: Result, metric_name: str, item_type: str | None = None) -> Estimate:
    def select_subset(result: Result) -> Result:
        items = [item for item in result.items if item_type is None or str(item.get("type")) == item_type]
        definitions = [metric for metric in result.definitions if metric.name == metric_name]
        return replace(result, items=items, definitions=definitions)

    return compute_difference(select_subset(old), select_subset(new)).metrics[metric_name]
