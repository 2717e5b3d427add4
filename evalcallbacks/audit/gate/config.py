"""The default rules of the gate, and the parser for the config file that overrides them."""

import difflib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from evalcallbacks.audit.gate.thresholds import Direction, GateConfigError, Threshold, parse_threshold
from evalcallbacks.audit.ratings import MIN_CORRELATION
from evalcallbacks.data.readers.yaml_rows import read_yaml
from evalcallbacks.errors import format_value
from evalcallbacks.schema import Row
from evalcallbacks.utils.text import normalize_column_name

DIRECTIONS: tuple[Direction, ...] = ("at_least", "at_most")
#: Per check: the direction, the threshold without a baseline, and the threshold with a baseline.
DEFAULT_THRESHOLDS: dict[str, tuple[Direction, str, str]] = {
    "held_out_perplexity": ("at_most", "15", "baseline + 5%"),
    "out_of_domain_perplexity": ("at_most", "150", "baseline + 5%"),
    "perplexity_gap": ("at_most", "10", "baseline + 10%"),
    "hellaswag_tiny": ("at_least", "0.5", "baseline - 0.05"),
    "probes": ("at_least", "0.3", "baseline - 0.1"),
    "probes_by_type": ("at_least", "0.1", "baseline - 0.2"),
    "pass_at_5": ("at_least", "0.4", "baseline - 0.1"),
    "ratings": ("at_least", "3", "3"),
    "judge": ("at_least", "3", "baseline - 0.25"),
    "judge_agreement": ("at_least", str(MIN_CORRELATION), str(MIN_CORRELATION)),
    "contamination": ("at_most", "1%", "1%"),
}
_BASE_OPTIONS = [*DIRECTIONS, "required"]
#: The built-in checks whose options are not `_BASE_OPTIONS` plus `task`.
_OPTIONS_BY_CHECK = {
    "saturation": ["required", "task"],
    "perplexity_gap": _BASE_OPTIONS,
    "probes_by_type": [*_BASE_OPTIONS, "task", "types"],
}
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass(frozen=True)
class Rule:
    """The configuration of one check. `type_rules` overrides it for individual item types."""

    thresholds: tuple[Threshold, ...] = ()
    required: bool = True
    tasks: tuple[str, ...] = ()
    by_type: bool = False
    type_rules: Mapping[str, Rule] = field(default_factory=dict)
    enabled: bool = True


class GateConfig(NamedTuple):
    """A validated config. `rules` is keyed by the name of a built-in check or by `<task>/<metric>`."""

    rules: dict[str, Rule]
    baseline: str | None
    baseline_step: int | None


def read_settings(path: Path) -> Row:
    """Read a config file, normalize its top-level keys and make its `baseline` path absolute."""
    documents = [document for _, document in read_yaml(path)]
    try:
        if len(documents) != 1 or not isinstance(documents[0], dict):
            raise GateConfigError("expected one mapping, with entries such as `hellaswag_tiny: {at_least: 0.6}`.")
        valid_keys = [*DEFAULT_THRESHOLDS, "saturation", "baseline", "baseline_step"]
        settings = _normalize_keys(documents[0], valid_keys, allow_tags=True)
        if "baseline" in settings:
            settings["baseline"] = str(path.absolute().parent / Path(_parse_name(settings["baseline"])).expanduser())
    except GateConfigError as error:
        raise GateConfigError(f"{path}: {error}") from None
    return settings


def build_config(settings: Row, source: str) -> GateConfig:
    """Apply `settings` from the file `source` to the default rules. An omitted check keeps its default rule."""
    entries = dict(settings)
    baseline = entries.pop("baseline", None)
    step = entries.pop("baseline_step", None)
    if step is not None and not (baseline and isinstance(step, str) and step.isdecimal()):
        raise GateConfigError(f"{source}: baseline_step requires an integer and a baseline, got {format_value(step)}.")
    rules = {
        name: Rule((parse_threshold(direction, relative if baseline else absolute),), by_type=name == "probes_by_type")
        for name, (direction, absolute, relative) in DEFAULT_THRESHOLDS.items()
    }
    rules["saturation"] = Rule(required=False)
    errors = []
    for name, entry in entries.items():
        options = [*_BASE_OPTIONS, "by_type", "types"] if "/" in name else [*_BASE_OPTIONS, "task"]
        try:
            rule = _parse_rule(entry, rules.get(name, Rule()), _OPTIONS_BY_CHECK.get(name, options), bool(baseline))
            if "/" in name and rule.enabled and not rule.thresholds:
                raise GateConfigError("at_least or at_most is required.")
            if len(rule.tasks) > 1 and name not in ("contamination", "saturation"):
                raise GateConfigError("task must be a single name. Add a `<task>/<metric>` check for each other task.")
            rules[name] = rule
        except GateConfigError as error:
            errors.append(f"{source}: in {format_value(name)}, {error}")
    if errors:
        raise GateConfigError("\n".join(errors))
    return GateConfig(rules, baseline, None if step is None else int(step))


def _parse_rule(entry: Any, default: Rule, valid_options: Collection[str], has_baseline: bool) -> Rule:
    if isinstance(entry, str) and entry.lower() in _BOOLEANS:
        return replace(default, enabled=_BOOLEANS[entry.lower()])
    if not isinstance(entry, dict):
        raise GateConfigError(f"expected `off` or indented options such as `at_least: 0.6`, got {format_value(entry)}.")
    options = _normalize_keys(entry, valid_options)
    thresholds = tuple(parse_threshold(key, text) for key in DIRECTIONS for text in _get_list(options, key))
    if not has_baseline and any(threshold.is_relative for threshold in thresholds):
        raise GateConfigError("a relative threshold requires a baseline. Add `baseline: RUN` or --baseline RUN.")
    rule = Rule(thresholds or default.thresholds, _get_boolean(options, "required", default.required))
    if not isinstance(types := options.get("types", {}), dict):
        raise GateConfigError("types must map each item type to its options or to `off`.")
    return replace(
        rule,
        tasks=tuple(map(_parse_name, _get_list(options, "task"))),
        by_type=_get_boolean(options, "by_type", default.by_type or bool(types)),
        type_rules={name: _parse_rule(value, rule, _BASE_OPTIONS, has_baseline) for name, value in types.items()},
    )


def _normalize_keys(entries: Row, valid_keys: Collection[str], *, allow_tags: bool = False) -> Row:
    """Normalize the spelling of each key and reject unknown keys. `allow_tags` accepts any `<task>/<metric>`."""
    normalized: Row = {}
    for key, value in entries.items():
        is_tag = allow_tags and "/" in key
        name = key if is_tag else normalize_column_name(key.replace("@", " at "))
        if not is_tag and name not in valid_keys:
            hint = f"Valid keys: {', '.join(valid_keys)}{', <task>/<metric>' * allow_tags}."
            if suggestions := difflib.get_close_matches(name, list(valid_keys), n=1):
                hint = f"Did you mean {suggestions[0]}?"
            raise GateConfigError(f"unknown key {format_value(key)}. {hint}")
        if name in normalized:
            raise GateConfigError(f"duplicate key {name}. Remove one of the entries.")
        normalized[name] = value
    return normalized


def _get_boolean(options: Row, key: str, default: bool) -> bool:
    text = str(options.get(key, default)).lower()
    if text not in _BOOLEANS:
        raise GateConfigError(f"{key} must be true or false, got {format_value(options[key])}.")
    return _BOOLEANS[text]


def _get_list(options: Row, key: str) -> list[Any]:
    """Return an option as a list. An empty list counts as one value, so that the value's parser rejects it."""
    if key not in options:
        return []
    return value if isinstance(value := options[key], list) and value else [value]


def _parse_name(value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise GateConfigError(f"expected the name of a task or a run, got {format_value(value)}.")
    return value
