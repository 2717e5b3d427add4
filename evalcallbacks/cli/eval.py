"""`evalcallbacks eval`: evaluates a saved model, or each checkpoint of a run, and stores the results."""

import shlex
from pathlib import Path
from typing import Any

from lightning.fabric import Fabric

from evalcallbacks.cli.chosen_tasks import (
    DEFAULT_PERPLEXITY_TOKENS,
    create_named_task,
    create_perplexity_tasks,
    create_tasks,
)
from evalcallbacks.cli.config_files import find_config
from evalcallbacks.cli.eval_settings import EvalSettings
from evalcallbacks.cli.main import run_command
from evalcallbacks.cli.saved_models import SavedModel, open_saved_model
from evalcallbacks.engine.language_model import LanguageModel
from evalcallbacks.engine.model.distributed import ExecutionContext
from evalcallbacks.errors import SetupError
from evalcallbacks.evaluation.runner import validate_tasks
from evalcallbacks.reports.store import find_runs, open_run
from evalcallbacks.store.lineage import generate_run_id
from evalcallbacks.store.run_store import RunStore
from evalcallbacks.tasks.base import Task
from evalcallbacks.tinylm.data import resolve_text_path
from evalcallbacks.tinylm.module import silence_lightning
from evalcallbacks.tinylm.run_directory import RunDirectory
from evalcallbacks.training.checkpoints import evaluate_checkpoints
from evalcallbacks.training.evaluator import Evaluator
from evalcallbacks.utils.console import print_message


def evaluate_saved(
    model: str,
    *,
    tasks: list[str] | None = None,
    out_of_domain: str | None = None,
    config: str | None = None,
    step: int | None = None,
    out: Path | None = None,
    accelerator: str = "auto",
    precision: str | None = None,
) -> None:
    """Evaluate a saved model, or each checkpoint in a directory. A score that is already stored is never replaced.

    Args:
        model: A checkpoint or run directory from `evalcallbacks train`, or a transformers model name or directory.
        tasks: Any of hellaswag_tiny, probes, pass_at_5, judge, an item file, and lm-eval:NAME.
            By default the run's tasks, else the first three.
        out_of_domain: A text on which to measure perplexity.
        config: A config of `evalcallbacks train`, whose tasks are run in addition to `tasks`.
        step: Evaluate only the checkpoint of this step. For a single transformers model, the step to store it under.
        out: The output directory. By default the run's directory, else a new one under runs/.
        accelerator: cpu, cuda or mps.
        precision: As in Lightning, such as bf16-mixed. By default that of the run, else 32-true.
    """
    if step is not None and step < 0:
        raise SetupError(f"--step must be >= 0, got {step}.")
    source = open_saved_model(model, step)
    run_settings = EvalSettings(source.run.config_path if source.run else None)
    settings = run_settings if config is None else EvalSettings(find_config(config))
    selected_tasks: list[Task] = []
    held_out = None
    if config is not None or not (tasks or out_of_domain):
        selected_tasks = _create_configured_tasks(settings, include_background=config is not None)
        held_out = source.run.read_held_out_sections() if source.run else None
        out_of_domain = out_of_domain or settings.out_of_domain
    max_tokens = settings.perplexity_tokens or run_settings.perplexity_tokens or DEFAULT_PERPLEXITY_TOKENS
    selected_tasks += map(create_named_task, tasks or ())
    selected_tasks += create_perplexity_tasks(held_out, out_of_domain and resolve_text_path(out_of_domain), max_tokens)
    lm = _create_language_model(source, settings, accelerator, precision or source.precision)
    evaluator = Evaluator(lm, validate_tasks(selected_tasks))
    output_directory = out or (source.run or RunDirectory.create_next_version(Path("runs", f"eval-{source.name}"))).path
    parent_directory = output_directory / "evaluations"
    has_run = find_runs(parent_directory)
    store = open_run(parent_directory) if has_run else RunStore(parent_directory / generate_run_id())
    evaluate_checkpoints(source, evaluator, store)
    print_message(
        f"Curves, verdicts and items: evalcallbacks report {shlex.quote(str(RunDirectory(output_directory)))}"
    )


def _create_configured_tasks(settings: EvalSettings, *, include_background: bool) -> list[Task]:
    """A judge costs money and a code check runs generated code, so both need an explicit `--config`."""
    tasks = create_tasks(settings.task_names, settings.configured_tasks)
    for task in tasks:
        if task.background and not include_background:
            print_message(f"{task.name} is skipped. To run it, pass the run's config.yaml as --config.")
    return [task for task in tasks if include_background or not task.background]


def _create_language_model(
    source: SavedModel, settings: EvalSettings, accelerator: str, precision: Any
) -> LanguageModel:
    try:
        fabric = Fabric(accelerator=accelerator, devices=1, precision=precision)
    except Exception as error:  # An unknown value, or a missing device.
        raise SetupError(str(error)) from error
    model = fabric.to_device(fabric.strategy.precision.convert_module(source.model))
    context = ExecutionContext(autocast=fabric.autocast, device=fabric.device)
    lm = LanguageModel(model, source.tokenizer, execution_context=context, **settings.engine_options)
    if source.token_budget:
        lm.token_budget = source.token_budget
        # Setting it explicitly makes perplexity windows as long as tinylm's block_size, as during training.
        lm.max_length = lm.max_length
    return lm


def main(argv: list[str]) -> int:
    """Run the command, and return its exit code."""
    silence_lightning()
    return run_command("eval", evaluate_saved, argv, example="evalcallbacks eval runs/demo/version_0 --tasks mine.csv")
