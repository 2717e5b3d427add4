"""Finds, reads and instantiates the YAML configs of `train` and `eval`."""

import re
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentParser, Namespace

from evalcallbacks.errors import SetupError

BUNDLED_CONFIG_DIRECTORY = Path(__file__).parents[1] / "tinylm" / "configs"
_UNION_DETAIL = re.compile(r"\s*(Does not validate|Subtypes:|Errors:|Given value|- Expected a <class 'NoneType'>)")


def find_config(name: str) -> Path:
    """Return the file `name` if it exists, else the bundled config that `NAME` or `configs/NAME.yaml` refers to."""
    if (file := Path(name).expanduser()).is_file():
        return file
    bundled_files = sorted(BUNDLED_CONFIG_DIRECTORY.glob("*.yaml"))
    for file in bundled_files:
        if name in (file.stem, file.name, f"configs/{file.name}"):
            return file
    raise SetupError(
        f"--config {name}: no such file. Bundled configs: {', '.join(file.stem for file in bundled_files)}."
    )


def read_config(file: Path) -> dict[str, Any]:
    """Parse a YAML file whose top level is a mapping."""
    try:
        config = yaml.safe_load(file.read_bytes())
    except yaml.YAMLError as error:
        raise SetupError(f"{file}: not YAML: {error}") from error
    if not isinstance(config, dict):
        raise SetupError(f"{file}: expected a YAML mapping. `evalcallbacks train --print_config` prints an example.")
    return config


def format_parser_error(error: Exception) -> str:
    """Format a jsonargparse error on one line, without its details for each member of a union type."""
    lines = (line for line in str(error).splitlines() if not _UNION_DETAIL.match(line))
    return " ".join(line.strip().removeprefix("- ") for line in lines)


def instantiate_config(parser: ArgumentParser, config: Namespace) -> Namespace:
    """Instantiate the classes in `config`. Raise a constructor's own message, which jsonargparse wraps in its error."""
    try:
        instances: Namespace = parser.instantiate(config)
    except ValueError as error:
        cause: BaseException = error
        while cause.__cause__ is not None and not isinstance(cause, SetupError):
            cause = cause.__cause__
        raise SetupError(str(cause)) from error
    return instances
