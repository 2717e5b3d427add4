"""Temporarily replaces an attribute of one object."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def override_attribute(instance: object, name: str, value: Any) -> Iterator[None]:
    """Set `instance.<name>` to `value` in the block, bypassing `__setattr__`."""
    attributes = vars(instance)
    previous = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        attributes.pop(name, None)
        attributes.update(previous)
