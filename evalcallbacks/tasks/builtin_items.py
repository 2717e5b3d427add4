"""Paths and version of the built-in items, which are model-written and model-labelled."""

from pathlib import Path

HELLASWAG_TINY = Path(__file__).parent / "data" / "hellaswag_tiny.jsonl"
PROBES = Path(__file__).parent / "data" / "probes.jsonl"
#: Part of the fingerprint. Increase it in any release that changes an item.
VERSION = 1
