"""Shorthand for matching one completion."""

from evalcallbacks.tasks.matching.matcher import Matcher


def is_match(item, completion):
    return Matcher(item)(completion)
