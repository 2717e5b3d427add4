import pytest

from evalcallbacks import CodeCheck, LMEval, MultipleChoice, Perplexity, Probes
from evalcallbacks.tasks.registry import BUILT_IN_ITEM_FILES, BUILT_IN_TASKS


@pytest.mark.parametrize(
    ("name", "stored_class_name"),
    [("hellaswag_tiny", "HellaSwagTiny"), ("probes", "Probes"), ("pass_at_5", "PassAtK"), ("judge", "Judge")],
)
def test_each_key_creates_the_task_of_that_name(name, stored_class_name):
    task = BUILT_IN_TASKS[name]()
    assert (task.name, task.fingerprint()["task"]) == (name, stored_class_name)


def test_item_files_are_those_of_the_built_in_tasks():
    assert MultipleChoice(BUILT_IN_ITEM_FILES["hellaswag_tiny"]).items == BUILT_IN_TASKS["hellaswag_tiny"]().items
    assert Probes(BUILT_IN_ITEM_FILES["probes"]).items == BUILT_IN_TASKS["probes"]().items


def test_class_names_stored_in_fingerprints_are_unchanged():
    names = [cls.__qualname__ for cls in (MultipleChoice, Perplexity, LMEval, CodeCheck)]
    assert names == ["MultipleChoice", "Perplexity", "LMEval", "CodeCheck"]
