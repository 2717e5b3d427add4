"""Command dispatch, and the parser that `run_command` builds from a signature."""

import io
from pathlib import Path
from typing import Literal

import pytest

from evalcallbacks.cli import report
from evalcallbacks.cli.main import COMMANDS, main, run_command
from evalcallbacks.errors import SetupError


def get_help_text(capsys, *command):
    with pytest.raises(SystemExit) as exit_info:
        main([*command, "--help"])
    assert not exit_info.value.code
    return capsys.readouterr().out


def test_help_lists_every_command(capsys):
    text = get_help_text(capsys)
    assert all(f"\n  {command} " in text for command in COMMANDS)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_commands_help_has_an_example(capsys, command):
    _, example = get_help_text(capsys, command).split("Example", 1)
    assert f"evalcallbacks {command}" in " ".join(example.split())


def parse_arguments(*argv):
    received = {}

    def command(run: Path, *, a_name: str | None = None, by: Literal["x", "y"] = "x", n: int = 1, on: bool = False):
        """Do 100% of it.

        Args:
            n: At 95% or so.
        """
        received.update(run=run, a_name=a_name, by=by, n=n, on=on)

    assert run_command("try", command, list(argv), example="evalcallbacks try it") == 0
    return received


@pytest.mark.parametrize("value", ["null", "no", "007", "1e3", "[a]"])
def test_a_string_value_is_not_parsed_as_yaml(value):
    assert parse_arguments(value, "--a-name", value) == {
        "run": Path(value),
        "a_name": value,
        "by": "x",
        "n": 1,
        "on": False,
    }


def test_options_follow_the_signature_and_the_docstring(capsys):
    assert parse_arguments("r", "--by", "y", "--n", "3", "--on") == {
        "run": Path("r"),
        "a_name": None,
        "by": "y",
        "n": 3,
        "on": True,
    }
    with pytest.raises(SystemExit):
        parse_arguments("--help")
    assert "At 95% or so. Default: 1." in capsys.readouterr().out
    with pytest.raises(SystemExit, match="2"):
        parse_arguments("r", "--by", "z")


def test_a_name_that_the_terminal_cannot_encode_is_escaped(tmp_path, monkeypatch):
    (tmp_path / "scores.csv").write_text("step,정확도\n1,0.5\n", "utf-8")
    monkeypatch.setattr("sys.stdout", pipe := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    assert main(["report", str(tmp_path / "scores.csv")]) == 0
    assert pipe.buffer.getvalue().startswith(rb"\uc815\ud655\ub3c4  0.500")


@pytest.mark.parametrize(
    ("error", "status", "expected_stderr"),
    [
        (SetupError("bad \x1b[2J\nrow"), 2, "evalcallbacks report: bad \\x1b[2J\nrow\n"),
        (PermissionError("denied"), 2, "evalcallbacks report: denied\n"),
        (KeyboardInterrupt(), 130, ""),
    ],
    ids=["setup error", "OS error", "interrupt"],
)
def test_expected_errors_print_no_traceback(monkeypatch, capsys, error, status, expected_stderr):
    def raise_error(argv):
        raise error

    monkeypatch.setattr(report, "main", raise_error)
    assert main(["report"]) == status
    assert capsys.readouterr().err == expected_stderr
