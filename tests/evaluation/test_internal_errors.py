"""In tests, handlers that log and continue re-raise this package's own programming errors."""

import pytest

from evalcallbacks import LanguageModel, Metric, Task
from evalcallbacks.errors import RAISE_INTERNAL_ERRORS_VARIABLE, validate_int
from evalcallbacks.evaluation.runner import TaskRunner
from evalcallbacks.utils.console import log_and_suppress_errors
from evalcallbacks.utils.text import truncate_text
from tests.support import model_zoo
from tests.support.tiny_models import build_tiny_tokenizer


class FailingTask(Task):
    name = "failing"
    metrics = (Metric("accuracy"),)

    def __init__(self, raise_error, background):
        self.raise_error = raise_error
        self.background = background

    def run(self, lm):
        return []

    def grade(self, outputs):
        self.raise_error()


def raise_type_error_in_package():
    truncate_text(None, 1)


def raise_type_error_in_test():
    raise TypeError("injected")


def raise_setup_error_in_package():
    validate_int("k", 0, 1)


def call_with_suppression(raise_error):
    with log_and_suppress_errors("The call failed"):
        raise_error()


def call_in_task(raise_error, background=False):
    runner = TaskRunner(
        LanguageModel(model_zoo.build_native_gpt(), build_tiny_tokenizer()), [FailingTask(raise_error, background)]
    )
    runner.begin(None, None)
    (result,) = [*runner.run(0).values(), *(result for _, result in runner.collect(30))]
    assert result.error is not None


def call_in_background_task(raise_error):
    call_in_task(raise_error, background=True)


pytestmark = pytest.mark.parametrize("call", [call_with_suppression, call_in_task, call_in_background_task])


def test_a_programming_error_in_the_package_propagates(call):
    with pytest.raises(TypeError, match="NoneType"):
        call(raise_type_error_in_package)


@pytest.mark.parametrize("raise_error", [raise_type_error_in_test, raise_setup_error_in_package])
def test_other_errors_are_handled(call, raise_error):
    call(raise_error)


def test_a_programming_error_is_handled_by_default(call, monkeypatch):
    monkeypatch.delenv(RAISE_INTERNAL_ERRORS_VARIABLE)
    call(raise_type_error_in_package)
