"""Decides which curves continue after a resume. A task whose scores are no longer comparable starts a new curve."""

from collections.abc import Collection, Mapping
from typing import Any

from evalcallbacks.schema import Result
from evalcallbacks.store.comparability import format_length_mismatch, get_effective_length
from evalcallbacks.store.run_store import RunStore
from evalcallbacks.training.evaluator import Evaluator
from evalcallbacks.training.history import MetricHistory, get_main_tag, get_task_tags
from evalcallbacks.utils.console import log_and_suppress_errors, print_message
from evalcallbacks.utils.io import compute_digest


def restore_curves(
    history: MetricHistory,
    store: RunStore | None,
    evaluator: Evaluator,
    task_states: Mapping[str, Any],
    weights_kind: str | None,
) -> bool:
    """Restore the curves of the tasks that have not changed. Return whether that is all of them."""
    restored_count = 0
    for name, task in history.tasks.items():
        fingerprint = evaluator.runner.fingerprints[name]
        digest = history.statuses[name].fingerprint_digest = compute_digest([fingerprint, get_task_tags(task)])
        if (state := task_states.get(name)) is None:
            continue
        if state["fingerprint"] != digest:
            cause = _format_window_change(store, name, evaluator.max_lengths[name]) if "windows" in fingerprint else ""
            print_message(f"{name} has changed since the checkpoint{cause}, so it starts a new curve.")
        elif weights_kind and state.get("weights") not in (None, weights_kind):
            cause = f"it now scores the {weights_kind}, not the {state['weights']} weights"
            _archive_curve(store, name, fingerprint, "other-weights", cause)
        elif evaluator.lm.tokenizer.prefix_ids and state.get("cut_to") and "max_length" not in state:  # Version 0.1.
            _archive_curve(store, name, fingerprint, "cut-short", "its truncated items now keep their BOS token")
        else:
            history.load_state_dict({name: state})
            restored_count += 1
    return restored_count == len(history.tasks)


def load_missing_results(
    history: MetricHistory, store: RunStore, fingerprints: Mapping[str, Any], steps: Collection[int]
) -> None:
    """Add the results of `steps` that were stored after the checkpoint was saved."""
    for name, task in history.tasks.items():
        missing_steps = set(steps) - set(history.curves[get_main_tag(task)].steps)
        with log_and_suppress_errors(f"The stored results of {name} could not be read"):
            for series in store.list_series() if missing_steps else ():
                if series.task == name and compute_digest(series.fingerprint) == compute_digest(fingerprints[name]):
                    for step in sorted(missing_steps.intersection(series.steps)):
                        history.add_record(series.read_record(step))


def reset_curves_if_length_changed(history: MetricHistory, store: RunStore | None, result: Result) -> None:
    """Start a new curve if items are truncated to another length, which changes their scores."""
    status = history.statuses[result.task]
    has_changed = status.has_max_length and status.max_length != result.max_length
    if has_changed and not result.error and (result.truncated or status.truncation_length):
        history.reset_curves(result.task)
        mismatch = format_length_mismatch(result.max_length, status.max_length)
        cause = f"{mismatch} before, and some of its items exceed the shorter limit"
        _archive_curve(store, result.task, result.fingerprint, "cut-short", cause)


def _archive_curve(store: RunStore | None, name: str, fingerprint: dict[str, Any], label: str, cause: str) -> None:
    print_message(f"{name} starts a new curve: {cause}.")
    with log_and_suppress_errors(f"The earlier results of {name} could not be archived"):
        if store is not None:
            store.archive_curve(name, fingerprint, label)


def _format_window_change(store: RunStore | None, name: str, window_length: int | None) -> str:
    with log_and_suppress_errors(f"The stored results of {name} could not be read"):
        if store is not None and (series := store.series().get(name)):
            previous_length = get_effective_length(series.get_latest_result())
            if previous_length != window_length:
                return f" ({format_length_mismatch(window_length, previous_length)})"
    return ""
