"""Matching of completions against expected answers."""
