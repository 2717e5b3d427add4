"""Creates the tasks of `train` and `eval` from task names, config entries and perplexity texts."""

from collections.abc import Sequence
from pathlib import Path

from evalcallbacks.data.items import load_items
from evalcallbacks.errors import SetupError
from evalcallbacks.tasks.base import Task
from evalcallbacks.tasks.generation import Probes
from evalcallbacks.tasks.multiple_choice import MultipleChoice
from evalcallbacks.tasks.perplexity import Perplexity
from evalcallbacks.tasks.registry import BUILT_IN_TASKS, create_built_in_tasks

DEFAULT_PERPLEXITY_TOKENS = 8_192
LM_EVAL_PREFIX = "lm-eval:"
TASK_NAME_HELP = f"{', '.join(BUILT_IN_TASKS)}, an item file, or {LM_EVAL_PREFIX}NAME"


def create_tasks(task_names: Sequence[str] | None, configured_tasks: Sequence[Task] | None) -> list[Task]:
    """Return the named tasks followed by the configured tasks, or the default tasks if both are None."""
    if task_names is None and configured_tasks is None:
        return create_built_in_tasks()
    return [*map(create_named_task, task_names or ()), *(configured_tasks or ())]


def create_named_task(name: str) -> Task:
    """Create the task for one value of `--tasks`: a built-in name, `lm-eval:NAME`, or the path of an item file."""
    if name in BUILT_IN_TASKS:
        return BUILT_IN_TASKS[name]()
    if name.startswith(LM_EVAL_PREFIX):
        from evalcallbacks.tasks.lm_eval.task import LMEval

        return LMEval(name.removeprefix(LM_EVAL_PREFIX))
    if not (file := Path(name).expanduser()).is_file():
        raise SetupError(f"--tasks: {name!r} is neither a task nor a file. Expected {TASK_NAME_HELP}.")
    return MultipleChoice(file) if "choices" in load_items(file)[0] else Probes(file)


def create_perplexity_tasks(
    held_out: list[str] | None, out_of_domain: str | Path | None, max_tokens: int
) -> list[Task]:
    """Create a `Perplexity` task for each of the two texts that is not empty."""
    texts = {"held_out": held_out, "out_of_domain": out_of_domain}
    return [Perplexity(text, name=name, max_tokens=max_tokens) for name, text in texts.items() if text]
