"""File access for all readers: format suffixes, gzip, decoding and size limits."""

import contextlib
import gzip
import zlib
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path

import webencodings

from evalcallbacks.errors import SetupError

MAX_BYTES = 512 * 2**20
MAX_ROWS = 1_000_000
MAX_DEPTH = 32
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")


def get_format_suffix(path: Path) -> str:
    """Return the lowercase suffix of `path`, ignoring a final `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextlib.contextmanager
def open_file(path: Path) -> Iterator[BufferedReader | gzip.GzipFile]:
    """Open `path` in binary mode, decompressing a `.gz` file. Read errors are raised as `SetupError`."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield file
    except (OSError, EOFError, zlib.error) as error:
        raise SetupError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def read_bytes(path: Path, max_bytes: int = MAX_BYTES) -> bytes:
    """Return the decompressed content of a file of at most `max_bytes`."""
    with open_file(path) as file:
        data = file.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise SetupError(f"{path} contains more than {max_bytes // 2**20} MiB, the limit for its format. Split it.")
    return data


def read_text(path: Path, max_bytes: int = MAX_BYTES) -> str:
    """Return the decoded content of a file, with line endings normalized to LF."""
    data = read_bytes(path, max_bytes)
    try:
        text: str = webencodings.decode(data, "utf-8", errors="strict")[0]
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SetupError(f'{path}, line {line}: not UTF-8. Save it as UTF-8 ("CSV UTF-8" in Excel).') from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
