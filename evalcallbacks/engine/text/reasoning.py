"""Locates reasoning blocks, such as `<think>...</think>`, in prompts and completions."""

import re
from typing import NamedTuple

HARMONY_CHANNEL = "<|channel|>"
#: In the harmony format (gpt-oss) this token closes a channel. It ends a completion only after the final channel.
HARMONY_CHANNEL_END = "<|end|>"
HARMONY_TURN_ENDS = ("<|return|>", "<|call|>")


class BlockFormat(NamedTuple):
    """The delimiters of one kind of reasoning block."""

    start_tag: str
    end_pattern: re.Pattern[str]  #: Matches the text after which the answer begins.
    end_text: str  #: Closes an open block as the model would.


def _build_format(start_tag: str, end_tag: str) -> BlockFormat:
    # The answer excludes the line breaks after the block, but includes the indentation of its first line.
    return BlockFormat(start_tag, re.compile(re.escape(end_tag) + r"(?:\s*\n| *)"), f"\n{end_tag}\n\n")


HARMONY = BlockFormat(
    HARMONY_CHANNEL,
    re.compile(r"(?:<\|channel\|>|\A)\s*final[^<]*(?:<\|constrain\|>[^<]*)?<\|message\|>"),
    "<|end|><|start|>assistant<|channel|>final<|message|>",
)
FORMATS = (
    _build_format("<think>", "</think>"),
    _build_format("<thinking>", "</thinking>"),
    _build_format("<seed:think>", "</seed:think>"),
    _build_format("[THINK]", "[/THINK]"),
    HARMONY,
)
_FORMAT_BY_TAG = {block_format.start_tag: block_format for block_format in FORMATS}
START_TAG = re.compile("|".join(map(re.escape, _FORMAT_BY_TAG)))
LEADING_START_TAG = re.compile(rf"\s*({START_TAG.pattern})")
_TAG_PREFIXES = frozenset(tag[:length] for tag in _FORMAT_BY_TAG for length in range(len(tag)))
_TURN_BOUNDARY = re.compile(r"<[|\uff5c](?!message|constrain)[^<>]+>|<end_of_turn>|</s>|\[/INST\]")


def find_open_block(prompt: str) -> BlockFormat | None:
    r"""Return the format of the block that `prompt` ends in, or None. A tag that is only mentioned opens none.

    >>> find_open_block("Assistant: <think>\nFirst,").start_tag, find_open_block("What does <think> mean?")
    ('<think>', None)
    """
    matches = list(START_TAG.finditer(prompt))
    if not matches:
        return None
    match = matches[-1]
    block_format = _FORMAT_BY_TAG[match[0]]
    content = prompt[match.end() :]
    if block_format.end_pattern.search(prompt, match.start()) or _TURN_BOUNDARY.search(content):
        return None
    previous_character = prompt[: match.start()].rstrip(" ")[-1:]
    starts_reply = previous_character in ("", "\n", ">", "]") or (previous_character in ":.?" and content[:1] == "\n")
    return block_format if starts_reply or block_format is HARMONY or not content.strip() else None


def close_open_block(prompt: str) -> str:
    r"""Return `prompt` with its open block closed, so that the answer comes next.

    >>> close_open_block("Q: Why?\n<think>\n")
    'Q: Why?\n<think>\n\n</think>\n\n'
    """
    block_format = find_open_block(prompt)
    return prompt if block_format is None else prompt + block_format.end_text


def find_answer_start(completion: str, open_block: BlockFormat | None = None) -> int | None:
    r"""Return the index that follows the leading blocks of `completion`, or None if it ends inside one.

    `open_block` is the block that the prompt ends in.

    >>> [find_answer_start(text) for text in ("Iron", "<think>Fe</think>\n\nIron", "<think>Fe")]
    [0, 19, None]
    """
    index = 0
    while True:
        if open_block is None:
            start = LEADING_START_TAG.match(completion, index)
            if start is None:
                return index
            open_block = _FORMAT_BY_TAG[start[1]]
        end = open_block.end_pattern.search(completion, index)
        if end is None:
            return None
        index = end.end()
        open_block = None


def may_open_block(text: str) -> bool:
    """Return whether further tokens could turn `text` into a start tag."""
    return text.lstrip() in _TAG_PREFIXES
