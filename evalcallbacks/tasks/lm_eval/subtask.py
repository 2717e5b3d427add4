"""Wraps one lm-eval task object: builds its requests and processes their responses."""

import io
import math
from collections.abc import Callable
from contextlib import redirect_stderr
from operator import attrgetter
from typing import Any, NamedTuple

from evalcallbacks.errors import SetupError
from evalcallbacks.schema import Row
from evalcallbacks.tasks.lm_eval.loader import LM_EVAL_SEED, get_filter_names


class Item(NamedTuple):
    """One document and its requests. Only multiple-choice items have `choices` and an `answer` index."""

    document_index: int
    instances: list[Any]
    choices: list[str] | None
    answer: int | None


class Subtask:
    """An lm-eval `task`, restricted to the documents at `indices`."""

    def __init__(self, task: Any, indices: list[int], shots: int | None) -> None:
        self.task = task
        self.indices = indices
        self.name = str(task.task_name)
        if getattr(task, "UNSAFE_CODE", False):
            raise SetupError(f"{self.name} would run generated code without a sandbox. Use PassAtK with CodeCheck.")
        if getattr(task, "MULTIMODAL", False):
            raise SetupError(f"{self.name} is multimodal, but only text tasks are supported.")
        config_shots = task.get_config("num_fewshot")
        # As in lm-eval, num_fewshot=0 in the config overrides `shots`: such a prompt already has its examples.
        self.shots: int = (config_shots or 0) if shots is None or config_shots == 0 else shots
        task.set_config("num_fewshot", self.shots)
        self.items: list[Item] = []

    def build_items(self, system: str | None, chat_template: Callable[..., str] | None) -> None:
        """Render the prompts with lm-eval, and set `items`."""
        self.task.set_fewshot_seed(LM_EVAL_SEED)
        with redirect_stderr(io.StringIO()):  # Suppress lm-eval's progress bar.
            self.task.build_all_requests(
                samples=set(self.indices),
                system_instruction=system,
                apply_chat_template=chat_template is not None,
                fewshot_as_multiturn=True,
                chat_template=chat_template,
            )
        by_document: dict[int, list[Any]] = {}
        for instance in self.task.instances:
            by_document.setdefault(instance.doc_id, []).append(instance)
        self.items = [
            Item(self.indices[doc_id], sorted(instances, key=attrgetter("idx")), *self._get_choices(instances[0]))
            for doc_id, instances in by_document.items()
        ]

    def _get_choices(self, instance: Any) -> tuple[list[str] | None, int | None]:
        # A custom `process_results` may accept several choices, regardless of the target.
        if self.task.OUTPUT_TYPE != "multiple_choice" or self.task.get_config("process_results") is not None:
            return None, None
        choices = list(self.task.doc_to_choice(instance.doc))
        gold = (self.task.doc_to_text if self.task.multiple_input else self.task.doc_to_target)(instance.doc)
        gold = choices.index(gold) if isinstance(gold, str) and gold in choices else gold
        return choices, gold if isinstance(gold, int) and 0 <= gold < len(choices) else None

    def process_results(self) -> dict[str, list[Row]]:
        """Return lm-eval's metric values for each item, by filter name. An item with a NaN response has none."""
        self.task.apply_filters()

        def process_item(item: Item, filter_name: str) -> Any:
            responses = [instance.filtered_resps[filter_name] for instance in item.instances]
            return {} if has_nan(item) else self.task.process_results(item.instances[0].doc, responses)

        return {name: [process_item(item, name) for item in self.items] for name in get_filter_names(self.task)}

    def get_question(self, item: Item) -> Row:
        """Return the row of `Task.questions` for `item`."""
        prompt = item.instances[0].args[0]
        if item.choices is not None and item.answer is not None:
            return {"prompt": prompt, "choices": item.choices, "answer": item.answer}
        if self.task.OUTPUT_TYPE == "loglikelihood_rolling":
            return {"prompt": prompt}
        return {"prompt": prompt, "expected": str(self.task.doc_to_target(item.instances[0].doc))}


def has_nan(item: Item) -> bool:
    """Return whether a log-likelihood of `item` is NaN, which lm-eval's argmax would select."""
    responses = (instance.resps[0] for instance in item.instances if instance.request_type != "generate_until")
    return any(math.isnan(response[0] if isinstance(response, tuple) else response) for response in responses)
