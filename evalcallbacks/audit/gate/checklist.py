"""Runs all checks of the release gate on the stored results of a run. No model is evaluated."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from evalcallbacks.audit.gate.config import Rule, build_config
from evalcallbacks.audit.gate.measurements import Measurement, RunSnapshot
from evalcallbacks.audit.gate.rules import CheckResult, evaluate_rule
from evalcallbacks.audit.gate.thresholds import GateConfigError, Status, get_worst_status
from evalcallbacks.errors import SetupError, format_value
from evalcallbacks.reports.html import GateRow
from evalcallbacks.reports.report import Report, build_report
from evalcallbacks.reports.store import open_run
from evalcallbacks.schema import Row
from evalcallbacks.store.run_store import RunStore
from evalcallbacks.store.serialization import read_document, write_document
from evalcallbacks.tasks.registry import BUILT_IN_TASKS

SETTINGS_FILE = "gate.json"
DEFAULT_SOURCE = "the defaults"
#: The checks that read one metric: the default task name and the metric.
METRIC_CHECKS = {
    "held_out_perplexity": ("held_out", "perplexity"),
    "out_of_domain_perplexity": ("out_of_domain", "perplexity"),
    "hellaswag_tiny": ("hellaswag_tiny", "accuracy"),
    "probes": ("probes", "pass_rate"),
    "probes_by_type": ("probes", "pass_rate"),
    "pass_at_5": ("pass_at_5", "pass_rate"),
    "judge": ("judge", "score"),
}
#: The `eval` options that run each default task.
EVAL_OPTIONS = {task: f" --tasks {task}" for task in BUILT_IN_TASKS} | {"out_of_domain": " --out_of_domain TEXT"}
#: Every other verdict state fails the saturation check.
STATUS_BY_VERDICT: dict[str, Status] = {"saturated": "pass", "too_early": "undecided", "too_noisy": "undecided"}


@dataclass(frozen=True)
class Checklist:
    """The results of all enabled checks at `step`."""

    step: int
    checks: list[CheckResult]

    @property
    def passed(self) -> bool:
        return get_worst_status(check.status for check in self.checks if check.required) == "pass"

    def format_summary(self) -> str:
        """Return the overall outcome, with the number of required checks per status."""
        statuses = [check.status for check in self.checks if check.required]
        counts = ", ".join(f"{statuses.count(status)} {status}" for status in sorted(set(statuses)))
        return f"Step {self.step:,} {'passes' if self.passed else 'does not pass'}. Required checks: {counts}."


def run_gate(
    store: RunStore, name: str, settings: Row, *, source: str, step: int | None = None, report: Report | None = None
) -> Checklist:
    """Check the run `name` against `settings` from the file `source`. Pass `report` to avoid reloading the curves."""
    config = build_config(settings, source)
    run = RunSnapshot(store, name, step)
    baseline = RunSnapshot(open_run(path), path, config.baseline_step) if (path := config.baseline) else None
    runner = _CheckRunner(config.rules, run, baseline, report)
    checks: list[CheckResult] = []
    for check_name, rule in config.rules.items():
        try:
            checks += runner.run_check(check_name, rule) if rule.enabled else []
        except GateConfigError as error:
            raise GateConfigError(f"{source}: in {format_value(check_name)}, {error}") from None
    if not any(check.required for check in checks):
        raise GateConfigError(f"{source}: no check is required, so any model would pass. Require at least one.")
    return Checklist(run.step, checks)


def save_settings(store: RunStore, settings: Row, source: str, step: int | None) -> None:
    """Store the settings for the HTML report. Write errors are ignored, so that a read-only run can be gated."""
    with contextlib.suppress(OSError):
        write_document(store.folder / SETTINGS_FILE, {"settings": settings, "source": source, "step": step})


def get_gate_rows(store: RunStore, name: str, report: Report | None = None) -> list[GateRow]:
    """Return the checklist for the HTML report, with the settings of the latest `gate` command or the defaults."""
    path = store.folder / SETTINGS_FILE
    try:
        saved = read_document(path) if path.exists() else {"settings": {}, "source": DEFAULT_SOURCE, "step": None}
        result = run_gate(store, name, saved["settings"], source=saved["source"], step=saved["step"], report=report)
    except SetupError as error:  # A deleted baseline must not prevent the rest of the report.
        return [GateRow("gate", "not measured", str(error), "", True)]
    rows = [GateRow(row.name, row.status, row.format_details(), row.command, row.required) for row in result.checks]
    summary = f"{result.format_summary()} Thresholds: {saved['source']}."
    return [*rows, GateRow("gate", "pass" if result.passed else "fail", summary, "", True)]


@dataclass
class _CheckRunner:
    """Selects the measurements that each check needs, and evaluates its rule on them."""

    rules: dict[str, Rule]
    run: RunSnapshot
    baseline: RunSnapshot | None
    report: Report | None

    def run_check(self, name: str, rule: Rule) -> Iterator[CheckResult]:
        match name:
            case "perplexity_gap":
                held_out = self._resolve_task("held_out_perplexity")
                out_of_domain = self._resolve_task("out_of_domain_perplexity")
                yield self._evaluate(name, rule, lambda run: run.measure_perplexity_gap(held_out, out_of_domain))
            case "ratings":
                task = rule.tasks[0] if rule.tasks else self._resolve_task("judge")
                if not rule.tasks and task not in self.run.series:
                    task = self._resolve_task("probes")
                yield self._evaluate(name, rule, lambda run: run.measure_human_rating(task))
            case "judge_agreement":
                task = rule.tasks[0] if rule.tasks else self._resolve_task("judge")
                if task in self.run.series:
                    yield self._evaluate(name, rule, lambda run: run.measure_judge_agreement(task))
                else:
                    yield from self._check_metric(name, rule, task, "score", EVAL_OPTIONS["judge"])
            case "contamination":
                if not (tasks := list(rule.tasks) or self.run.list_tasks_with_answers()):
                    yield CheckResult(name, "not measured", rule.required, note="no task has items to search for")
                for task in tasks:
                    yield self._evaluate(f"{name}: {task}", rule, partial(RunSnapshot.measure_contamination, task=task))
            case "saturation":
                yield from self._check_saturation(rule)
            case _ if name in METRIC_CHECKS:
                task, metric = METRIC_CHECKS[name]
                yield from self._check_metric(name, rule, self._resolve_task(name), metric, EVAL_OPTIONS.get(task, ""))
            case _:
                task, _, metric = name.rpartition("/")
                yield from self._check_metric(name, rule, task, metric, " --tasks TASK")

    def _resolve_task(self, check_name: str) -> str:
        """Return the task that a check in `METRIC_CHECKS` reads."""
        if tasks := self.rules[check_name].tasks:
            return tasks[0]
        if check_name == "probes_by_type":
            return self._resolve_task("probes")
        judges = self.run.judge_tasks
        return judges[0] if check_name == "judge" and len(judges) == 1 else METRIC_CHECKS[check_name][0]

    def _evaluate(self, name: str, rule: Rule, measure: Callable[[RunSnapshot], Measurement]) -> CheckResult:
        baseline = self.baseline if any(threshold.is_relative for threshold in rule.thresholds) else None
        return evaluate_rule(name, rule, measure(self.run), measure(baseline) if baseline else None)

    def _check_metric(self, name: str, rule: Rule, task: str, metric: str, options: str) -> Iterator[CheckResult]:
        def measure(run: RunSnapshot, item_type: str | None = None) -> Measurement:
            judge_options = f" --config {run.quoted_name}/config.yaml" if task in run.judge_tasks else ""
            command = run.eval_command + (judge_options or options)
            return run.measure_score(task, metric, item_type)._replace(command=command)

        result = self.run.get_result(task)
        item_types = list(result.by_type) if result and rule.by_type else []
        if not item_types:
            yield self._evaluate(name, rule, measure)
        elif unknown := [item_type for item_type in rule.type_rules if item_type not in item_types]:
            raise GateConfigError(f"{task} has no type {format_value(unknown[0])}, only {', '.join(item_types)}.")
        for item_type in item_types:
            if (type_rule := rule.type_rules.get(item_type, rule)).enabled:
                yield self._evaluate(f"{name}: {item_type}", type_rule, partial(measure, item_type=item_type))

    def _check_saturation(self, rule: Rule) -> Iterator[CheckResult]:
        report = self.report or build_report(self.run.store, "", items=False)
        curves = {history.name: history.curve for history in report.current}
        for task in rule.tasks or curves:
            if task not in curves:
                raise GateConfigError(f"the run has no task {format_value(task)}, only {', '.join(curves)}.")
            verdict = report.get_verdict(curves[task])
            status = STATUS_BY_VERDICT.get(verdict.state, "fail")
            yield CheckResult(f"saturation: {task}", status, rule.required, note=verdict.sentence())
