"""`evalcallbacks check`: validates the items of a benchmark."""

from pathlib import Path

from rich.text import Text

from evalcallbacks.audit.contamination.items import get_question_texts, search_training_text, to_run_metadata
from evalcallbacks.audit.item_checks import ItemAudit, check_items, describe_contamination
from evalcallbacks.cli.item_files import show_search_progress, validate_output_path, write_items
from evalcallbacks.cli.main import run_command
from evalcallbacks.data.choices import AnswerFormat
from evalcallbacks.errors import SetupError
from evalcallbacks.reports.store import open_run
from evalcallbacks.reports.terminal import console
from evalcallbacks.store.serialization import to_strict_json
from evalcallbacks.tasks.registry import BUILT_IN_ITEM_FILES
from evalcallbacks.utils.text import escape_control_characters

MAX_PRINTED_ITEMS = 20


def main(argv: list[str]) -> int:
    """Run the command and return its exit status."""
    return run_command("check", check, argv, example="evalcallbacks check quiz.csv --train corpus.txt --clean ok.jsonl")


def check(
    items: Path,
    *,
    train: Path | None = None,
    clean: Path | None = None,
    overwrite: bool = False,
    json: bool = False,
    fields: dict[str, str | list[str]] | None = None,
    answer_format: AnswerFormat | None = None,
) -> int:
    """Check benchmark items for contamination, duplicates and answer bias. The exit status is 1 if a flaw is found.

    Args:
        items: An item file, hellaswag_tiny, probes, or a run directory, in which the result is stored for the gate.
        train: The training text to search for the items: a text file, a JSON Lines file, or a directory of them.
        clean: Write the items without flaws to this .jsonl file.
        overwrite: Replace the --clean file if it exists.
        json: Print the findings as JSON, with all affected items.
        fields: Maps field names to those of the file, such as '{context: ctx, choices: endings, answer: label}'.
        answer_format: How to interpret `answer`, if it cannot be detected from the items.
    """
    if items.is_dir():
        if train is None or clean is not None:
            raise SetupError(f"{items} is a directory. A run directory requires --train and does not support --clean.")
        audits = _check_run(items, train)
        document = {name: task_audit.to_dict() for name, task_audit in audits.items()}
    else:
        if clean is not None:
            validate_output_path(clean, overwrite, [items, train])
        source = items if items.exists() else BUILT_IN_ITEM_FILES.get(str(items), items)
        with show_search_progress() as progress:
            audit = check_items(source, train, fields=fields, answer_format=answer_format, progress=progress)
        audits = {str(items): audit}
        document = audit.to_dict()
    if json:
        print(to_strict_json(document, indent=True))
    else:
        for name, task_audit in audits.items():
            _print_audit(name, task_audit)
    if clean is not None:
        _write_clean_items(clean, audit, quiet=json)
    return int(any(task_audit.flaws for task_audit in audits.values()))


def _check_run(run: Path, train: Path) -> dict[str, ItemAudit]:
    store = open_run(run)
    questions = {name: series.read_record(series.steps[-1]).result.questions for name, series in store.series().items()}
    if not any(questions.values()):
        raise SetupError(f"{run}: no task has items to search for.")
    texts = {name: get_question_texts(task_questions) for name, task_questions in questions.items()}
    with show_search_progress() as progress:
        results = search_training_text(texts, train, progress)
    store.update_run_metadata(to_run_metadata(results))
    findings = {name: list(describe_contamination(result)) for name, result in results.items()}
    return {name: ItemAudit(questions[name], range(1, len(texts[name]) + 1), findings[name]) for name in results}


def _print_audit(name: str, audit: ItemAudit) -> None:
    lines = [Text(f"{escape_control_characters(name)}: {len(audit.items):,} items", "bold")]
    for finding in sorted(audit.findings, key=lambda finding: not finding.is_flaw):
        label = ("  flaw  ", "red") if finding.is_flaw else ("  note  ", "dim")
        lines.append(Text.assemble(label, escape_control_characters(finding.summary)))
        for item in audit.list_items(finding)[:MAX_PRINTED_ITEMS]:
            id_suffix = f" ({item['id']})" if item["id"] else ""
            lines.append(Text(escape_control_characters(f"          row {item['row']}{id_suffix}: {item['remark']}")))
        if len(finding.remarks) > MAX_PRINTED_ITEMS:
            lines.append(Text(f"          and {len(finding.remarks) - MAX_PRINTED_ITEMS:,} more (see --json)"))
    if not audit.flaws:
        lines.append(Text("  No flaw found.", "green"))
    console.print(Text("\n").join(lines), soft_wrap=True)


def _write_clean_items(path: Path, audit: ItemAudit, *, quiet: bool) -> None:
    if not (items := audit.clean):
        raise SetupError(f"{path} was not written: every item has a flaw.")
    write_items(path, items)
    message = f"Wrote {len(items):,} of {len(audit.items):,} items to {path}."
    if any(flaw.kind in ("length", "position") for flaw in audit.flaws):
        message += " Removing items does not fix length or position bias."
    if not quiet:
        console.print(escape_control_characters(message), soft_wrap=True)
