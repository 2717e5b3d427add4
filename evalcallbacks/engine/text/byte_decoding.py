"""The bytes of each token, for `tokenizers` decoders whose output is the concatenation of those bytes."""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any

BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# The ByteLevel alphabet keeps printable Latin-1 bytes, and maps the others to the code points from 256 up.
_PRINTABLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_BY_CHARACTER = {chr(byte): byte for byte in _PRINTABLE_BYTES} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE_BYTES)))
}


def build_token_converter(decoder: Any) -> Callable[[str], bytes] | None:
    """Return a function from a token to its bytes, or None if `decoder` depends on the neighboring tokens.

    The function does not remove the space that some decoders remove from the start of a text.
    """
    try:
        config = json.loads(decoder.__getstate__())
    except Exception:  # There is no decoder, or it is written in Python and cannot be serialized.
        return None
    steps = config.get("decoders", [config])
    if [step["type"] for step in steps] == ["ByteLevel"]:
        return _convert_byte_level_token
    space_markers = []
    has_byte_fallback = False
    is_fused = False
    for step in steps:
        match step:
            case {"type": "Replace", "pattern": {"String": str(marker)}, "content": " "} if len(marker) == 1:
                space_markers.append(marker)
            case {"type": "Metaspace", "replacement": marker} if not is_fused:
                space_markers.append(marker)
            case {"type": "ByteFallback"} if not is_fused:
                has_byte_fallback = True
            case {"type": "Fuse"}:
                is_fused = True
            case {"type": "Strip", "stop": 0} if is_fused:
                pass
            case _:
                return None
    return partial(convert_piece, space_markers="".join(space_markers), has_byte_fallback=has_byte_fallback)


def convert_piece(token: str, space_markers: str = "▁", has_byte_fallback: bool = True) -> bytes:
    r"""Return the bytes of a SentencePiece-style token.

    >>> convert_piece("▁the"), convert_piece("<0xE5>")
    (b' the', b'\xe5')
    """
    if has_byte_fallback and (match := BYTE_TOKEN.fullmatch(token)):
        return bytes.fromhex(match[1])
    for marker in space_markers:
        token = token.replace(marker, " ")
    return token.encode()


def _convert_byte_level_token(token: str) -> bytes:
    try:
        return bytes(map(_BYTE_BY_CHARACTER.__getitem__, token))
    except KeyError:  # An added token is not written in the ByteLevel alphabet.
        return token.encode()
