"""Inspects user-supplied objects without importing their libraries."""

import inspect
from annotationlib import Format
from contextlib import suppress
from typing import Any


def get_int_attribute(instance: Any, *names: str) -> int | None:
    """Return the value of the first attribute or method in `names` that is a non-negative integer."""
    for name in names:
        with suppress(Exception):  # An unsupported property may raise any exception.
            value = getattr(instance, name)
            value = value() if inspect.ismethod(value) else value
            if type(value) is int and value >= 0:
                return value
    return None


def get_parameter_names(function: Any) -> set[str]:
    """Return the parameter names of `function`. Its annotations may use names imported under `TYPE_CHECKING`."""
    with suppress(ValueError):  # Compiled and scripted functions have no signature.
        return set(inspect.signature(function, annotation_format=Format.FORWARDREF).parameters)
    return set()


def has_base_class_named(instance: object, *class_names: str) -> bool:
    """Like `isinstance`, but match classes by name."""
    return any(base.__name__ in class_names for base in type(instance).__mro__)
