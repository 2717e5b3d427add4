"""Decides whether two results of one task are comparable, from their fingerprints and sequence lengths."""

from evalcallbacks.schema import Result, Row

#: Fingerprint keys that affect only one metric: a judge's baseline does not change its other scores.
_METRIC_BY_FINGERPRINT_KEY = {"against": "win_rate"}


def describe_length_mismatch(first: Result, second: Result) -> str | None:
    """Describe a difference in effective length that changed the model's inputs. Return None if there is none."""
    if first.error or second.error:
        return None
    lengths = [get_effective_length(first), get_effective_length(second)]
    if lengths[0] == lengths[1]:
        return None
    if None in lengths:  # No limit, or a file that does not record it.
        inputs_differ = first.truncated != second.truncated
    else:
        inputs_differ = bool(first.truncated or second.truncated)
    if not inputs_differ and first.fingerprint.get("windows") == second.fingerprint.get("windows"):
        return None
    return format_length_mismatch(*lengths)


def format_length_mismatch(first: int | None, second: int | None) -> str:
    """Format two values of `max_length` for a message.

    >>> format_length_mismatch(32, 2048)
    'max_length is 32 against 2,048'
    """
    lengths = ["unset" if length is None else f"{length:,}" for length in (first, second)]
    return "max_length is " + " against ".join(lengths)


def get_effective_length(result: Result) -> int | None:
    """Return the recorded `max_length` or, for a windowed task without one, the longest window's length."""
    if result.max_length is None and "windows" in result.fingerprint:
        return max((row.get("tokens", 0) for row in result.items), default=None)
    return result.max_length


def get_differing_keys(first: Row, second: Row, metric: str | None = None) -> list[str]:
    """Return the keys in which two fingerprints differ, and that affect every metric or the one named `metric`."""
    return [
        key
        for key in first | second
        if (key not in first or key not in second or first[key] != second[key])
        and _METRIC_BY_FINGERPRINT_KEY.get(key, metric) == metric
    ]


def describe_differences(first: Result, second: Result) -> str:
    """Describe why two results are not comparable. Return an empty string if they are."""
    length_mismatch = describe_length_mismatch(first, second)
    keys = get_differing_keys(first.fingerprint, second.fingerprint)
    if length_mismatch:  # These entries are derived from the lengths.
        keys = [key for key in keys if key not in ("windows", "max_window", "max_length")]
    entries = [f"{key} is {first.fingerprint.get(key)!r} against {second.fingerprint.get(key)!r}" for key in keys]
    return "; ".join(filter(None, [length_mismatch, *entries]))
