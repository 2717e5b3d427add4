"""`evalcallbacks gate`: checks a run against a release checklist."""

from pathlib import Path

from rich.table import Column, Table
from rich.text import Text

from evalcallbacks.audit.gate.checklist import DEFAULT_SOURCE, Checklist, run_gate, save_settings
from evalcallbacks.audit.gate.config import read_settings
from evalcallbacks.cli.main import run_command
from evalcallbacks.reports.store import open_run
from evalcallbacks.reports.terminal import console
from evalcallbacks.store.serialization import to_strict_json
from evalcallbacks.utils.text import escape_control_characters

STYLES = {"pass": "green", "fail": "bold red", "undecided": "yellow", "not measured": "yellow"}


def main(argv: list[str]) -> int:
    """Run the command and return its exit status."""
    return run_command("gate", gate, argv, example="evalcallbacks gate lightning_logs/version_0 --config gate.yaml")


def gate(
    run: str, *, config: str | None = None, baseline: str | None = None, step: int | None = None, json: bool = False
) -> int:
    """Check a run against a release checklist. The exit status is 0 only if every required check passes.

    Args:
        run: The log directory of the run.
        config: A YAML file of thresholds that override the defaults.
        baseline: The run that relative thresholds refer to. Overrides the baseline in --config.
        step: The step to check. Defaults to the last evaluated step.
        json: Print the checklist as JSON.
    """
    store = open_run(run)
    settings = {} if config is None else read_settings(Path(config))
    if baseline is not None:
        settings["baseline"] = str(Path(baseline).absolute())
    result = run_gate(store, run, settings, source=config or DEFAULT_SOURCE, step=step)
    save_settings(store, settings, config or DEFAULT_SOURCE, step)
    if json:
        checks = [check.to_dict() for check in result.checks]
        print(to_strict_json({"run": run, "step": result.step, "passed": result.passed, "lines": checks}, indent=True))
    else:
        _print_checklist(result)
    return 0 if result.passed else 1


def _print_checklist(result: Checklist) -> None:
    table = Table.grid(Column(no_wrap=True), Column(overflow="fold"), Column(overflow="fold"), padding=(0, 2))
    for check in result.checks:
        status = Text(check.status, STYLES[check.status]) if check.required else Text(f"({check.status})", "dim")
        table.add_row(status, *(Text(escape_control_characters(text)) for text in (check.name, check.format_details())))
    console.print(table)
    if not all(check.required for check in result.checks):
        console.print("A status in parentheses belongs to an optional check.", style="dim")
    # Commands are printed outside the table, unwrapped, so that they can be copied.
    for command in dict.fromkeys(check.command for check in result.checks if check.command):
        names = ", ".join({check.name.partition(": ")[0]: None for check in result.checks if check.command == command})
        console.print(escape_control_characters(f"\nFor {names}:\n  {command}", keep_lines=True), soft_wrap=True)
    console.print(Text(f"\n{result.format_summary()}", STYLES["pass" if result.passed else "fail"]), soft_wrap=True)
