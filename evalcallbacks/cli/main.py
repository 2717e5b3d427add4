"""The `evalcallbacks` command: dispatches to a subcommand and imports only its module."""

import argparse
import inspect
import io
import sys
import textwrap
from collections.abc import Callable
from importlib import import_module
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from evalcallbacks.errors import SetupError

#: Each command is implemented by `main(argv) -> int` in the sibling module of the same name.
COMMANDS = {
    "train": "Train the reference model and benchmark it during training.",
    "eval": "Benchmark a saved model.",
    "report": "Print a run's saturation verdicts and write an HTML report.",
    "compare": "Compare runs or steps, with paired differences.",
    "check": "Validate a benchmark's items.",
    "make": "Generate benchmark items from a text.",
    "rate": "Rate completions manually and measure the judge's agreement.",
    "gate": "Check a run against release criteria.",
}


def main(argv: list[str] | None = None) -> int:
    """Run a subcommand and return its exit status. `SetupError` and `OSError` print a message and return 2."""
    argv = sys.argv[1:] if argv is None else argv
    summaries = "\n".join(f"  {name:<9}{summary}" for name, summary in COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="evalcallbacks",
        description="Benchmark a language model while it trains, and see where each score saturates.",
        epilog=f"commands:\n{summaries}\n\nExample: evalcallbacks train && evalcallbacks report runs/demo/version_0",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="followed by --help for its options")
    command = parser.parse_args(argv[:1] or ["--help"]).command
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A pipe on Windows uses a legacy code page.
    try:
        return int(import_module(f"evalcallbacks.cli.{command}").main(argv[1:]))
    except KeyboardInterrupt:
        return 130
    except (SetupError, OSError) as error:
        from evalcallbacks.utils.text import escape_control_characters

        print(f"evalcallbacks {command}: {escape_control_characters(str(error), keep_lines=True)}", file=sys.stderr)
        return 2


def run_command(name: str, function: Callable[..., int | None], argv: list[str], *, example: str) -> int:
    """Call `function` with `argv`, parsed by a parser built from its signature and docstring.

    Parameters before the `*` are positional. The others are options, accepted with hyphens or underscores. A
    `list[str]` takes one or more values, and an option that defaults to False is a flag.
    """
    from docstring_parser import parse
    from jsonargparse import ArgumentParser

    docstring = parse(function.__doc__ or "")
    help_texts = {entry.arg_name: entry.description for entry in docstring.params}
    parameters = inspect.signature(function, eval_str=True).parameters
    positionals = [key.upper() for key, parameter in parameters.items() if _is_positional(parameter)]
    parser = ArgumentParser(
        prog=f"evalcallbacks {name}",
        usage=" ".join(["%(prog)s", *positionals, "[options]"]),
        description="\n\n".join(
            textwrap.fill(paragraph, 78) for paragraph in (docstring.description or "").split("\n\n")
        ),
        epilog=f"Example: {example}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    for key, parameter in parameters.items():
        _add_argument(parser, parameter, help_texts.get(key) or "")
    arguments = parser.instantiate(parser.parse_args(argv))
    return function(**{key: arguments[key] for key in parameters}) or 0


def _is_positional(parameter: inspect.Parameter) -> bool:
    return parameter.kind is not parameter.KEYWORD_ONLY and parameter.default is parameter.empty


def _add_argument(parser: argparse.ArgumentParser, parameter: inspect.Parameter, help_text: str) -> None:
    annotation = _unwrap_optional(parameter.annotation)
    default = parameter.default
    required = default is parameter.empty
    has_default = not (required or default is None or default is False)
    help_text = (f"{help_text} Default: {default}." if has_default else help_text).replace("%", "%%")
    options: dict[str, Any] = {"type": annotation}
    if default is False:
        options = {"action": "store_true"}
    elif annotation == list[str]:
        options = {"type": str, "nargs": "+"}
    elif get_origin(annotation) is Literal:
        options = {"choices": get_args(annotation)}
    if _is_positional(parameter):
        parser.add_argument(parameter.name, help=help_text, **options)
    else:
        flags = dict.fromkeys([f"--{parameter.name}", f"--{parameter.name.replace('_', '-')}"])
        parser.add_argument(*flags, help=help_text, required=required, default=None if required else default, **options)


def _unwrap_optional(annotation: Any) -> Any:
    """Return `T` for `T | None`, so that `null` parses as a string and an invalid value produces one error."""
    members = get_args(annotation)
    return members[0] if members[1:] == (NoneType,) else annotation
