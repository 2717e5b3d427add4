"""Reads the settings of a training config that `evalcallbacks eval` uses."""

from argparse import ArgumentError
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser

from evalcallbacks.cli.config_files import format_parser_error, instantiate_config, read_config
from evalcallbacks.errors import SetupError
from evalcallbacks.tasks.base import Task

_ENGINE_OPTION_TYPES = {"max_length": int, "bos": bool | int | str, "way": str}
_SETTING_TYPES: dict[str, Any] = {
    "tasks": list[str],
    "perplexity_tokens": int,
    "data.out_of_domain": str,
    "benchmark.tasks": Sequence[Task],
    **{f"benchmark.{name}": annotation for name, annotation in _ENGINE_OPTION_TYPES.items()},
}


class EvalSettings:
    """The settings in `file`. Each is None if the file does not set it, or if `file` is None."""

    def __init__(self, file: Path | None) -> None:
        self._parser = ArgumentParser(exit_on_error=False)
        for key, annotation in _SETTING_TYPES.items():
            self._parser.add_argument(f"--{key}", type=annotation | None)
        values = read_config(file) if file else {}
        for section in ("data", "benchmark"):
            if isinstance(section_values := values.get(section), dict):
                values |= {f"{section}.{name}": value for name, value in section_values.items()}
        try:
            self._config = self._parser.parse_object({key: values.get(key) for key in _SETTING_TYPES})
        except ArgumentError as error:
            raise SetupError(f"{file}: {format_parser_error(error)}") from error
        self.task_names: list[str] | None = self._config.tasks
        self.perplexity_tokens: int | None = self._config.perplexity_tokens
        self.out_of_domain: str | None = self._config.data.out_of_domain
        self.engine_options: dict[str, Any] = {name: self._config.benchmark[name] for name in _ENGINE_OPTION_TYPES}

    @cached_property
    def configured_tasks(self) -> Sequence[Task] | None:
        """The task objects under `benchmark.tasks`, instantiated on first use."""
        tasks: Sequence[Task] | None = instantiate_config(self._parser, self._config).benchmark.tasks
        return tasks
