"""Reduces hyperparameters to JSON-like data that is safe to store and share.

`save_hyperparameters` keeps any credential that a module was given. So no object's `str` or `repr` is ever used, and
a string is kept only if it is on the allowlist of `safe_strings`.
"""

import dataclasses
import enum
import inspect
import re
from collections.abc import Mapping, Sequence, Set
from numbers import Integral, Real
from pathlib import PurePath
from typing import Any

from evalcallbacks.store.safe_strings import HIDDEN, filter_string, is_readable, split_words

MAX_DEPTH = 8
#: A larger collection is data, such as a vocabulary.
MAX_ENTRIES = 1_000
#: A smaller integer is too short to be a credential, as in `d_key=64`.
MIN_SECRET_INTEGER = 1_000

# Integers and descriptive strings are kept by default, so these names override that.
_CREDENTIAL_NAME = re.compile(
    r"secret|passw|passphrase|passcode|credential|authoriz|\b(auth|pwd?|pin|otp|creds?|cookies?)\b"
    r"|(\b|api|access|private)(key|pass)$|^token$|(hf|hub|api|auth|access|bearer|session|refresh) ?token$"
)


def filter_hyperparameters(hyperparameters: Any) -> Any:
    """Return `hyperparameters` as JSON-like data, with `"(hidden)"` for each value that could be a credential.

    >>> filter_hyperparameters({"wandb": "abc", "optimizer": "adamw", "data": {"max_tokens": 64, "eos_token": "</s>"}})
    {'wandb': '(hidden)', 'optimizer': 'adamw', 'data': {'max_tokens': 64, 'eos_token': '</s>'}}
    """
    return _filter_value("", hyperparameters, ())


def _filter_value(name: str, value: Any, ancestor_ids: tuple[int, ...]) -> Any:
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        value = value.item()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, enum.Enum):
        return f"<{type(value).__name__}.{value.name}>"
    if _CREDENTIAL_NAME.search(" ".join(split_words(name))) and not _is_small_number(value):
        return HIDDEN
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, str):
        return filter_string(name, value)
    if isinstance(value, PurePath):
        return filter_string("path", str(value))
    if isinstance(value, bytes | bytearray | memoryview):
        return HIDDEN
    if id(value) not in ancestor_ids and len(ancestor_ids) < MAX_DEPTH:
        ancestor_ids = (*ancestor_ids, id(value))
        fields = _get_fields(value)
        if fields is not None and len(fields) <= MAX_ENTRIES:
            return _filter_fields(name, fields, ancestor_ids)
        if isinstance(value, Sequence | Set) and len(value) <= MAX_ENTRIES:
            return [_filter_value(name, entry, ancestor_ids) for entry in value]
    return _describe_type(value)


def _filter_fields(name: str, fields: Mapping[Any, Any], ancestor_ids: tuple[int, ...]) -> dict[Any, Any]:
    filtered: dict[Any, Any] = {}
    for index, key in enumerate(fields):
        is_safe_key = isinstance(key, int | float) or (isinstance(key, str) and is_readable(key.replace(":", "/")))
        try:
            value = _filter_value(key if isinstance(key, str) else name, fields[key], ancestor_ids)
        except Exception:  # A lazy config raises for a missing value, and the other fields must still be kept.
            value = HIDDEN
        filtered[key if is_safe_key else f"hidden_{index}"] = value
    return filtered


def _get_fields(value: Any) -> Mapping[Any, Any] | None:
    """Return the entries of a mapping or the public attributes of a config object, or None for other values."""
    if isinstance(value, Mapping):
        return value
    if callable(value) or inspect.ismodule(value):  # Such as a model or a tokenizer.
        return None
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
    elif isinstance(value, tuple):
        names = list(getattr(value, "_fields", ()))
    else:
        names = [*getattr(value, "__dict__", ()), *getattr(type(value), "__slots__", ())]
    return {name: getattr(value, name, None) for name in names if not name.startswith("_")} or None


def _describe_type(value: Any) -> str:
    if (type(value).__module__, type(value).__name__) in (("torch", "dtype"), ("torch", "device")):
        return str(value)
    if inspect.isclass(value) or inspect.isroutine(value):
        return f"<{'class' if inspect.isclass(value) else 'function'} {value.__name__.strip('<>')}>"
    return f"<{type(value).__name__} object>"


def _is_small_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < MIN_SECRET_INTEGER
