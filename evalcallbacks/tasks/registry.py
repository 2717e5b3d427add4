"""Maps the name of each built-in task to its constructor."""

from collections.abc import Callable

from evalcallbacks.tasks import builtin_items
from evalcallbacks.tasks.base import Task
from evalcallbacks.tasks.generation import PassAtK, Probes
from evalcallbacks.tasks.multiple_choice import HellaSwagTiny


def _create_judge() -> Task:
    from evalcallbacks.tasks.judge.task import Judge  # Most runs never import the judge.

    return Judge()


#: Each key is the `name` of the task that its value creates.
BUILT_IN_TASKS: dict[str, Callable[[], Task]] = {
    "hellaswag_tiny": HellaSwagTiny,
    "probes": Probes,
    "pass_at_5": PassAtK,
    "judge": _create_judge,
}
BUILT_IN_ITEM_FILES = {"hellaswag_tiny": builtin_items.HELLASWAG_TINY, "probes": builtin_items.PROBES}


def create_built_in_tasks() -> list[Task]:
    """Return the default tasks: all built-in tasks except the judge, which needs an API key."""
    return [create_task() for name, create_task in BUILT_IN_TASKS.items() if name != "judge"]
