"""`LMEval`: lm-eval builds the prompts and computes the metrics, and this package's engine runs the model."""

from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evalcallbacks.engine.requests import Request
from evalcallbacks.engine.text.reasoning import START_TAG
from evalcallbacks.errors import SetupError, validate_int
from evalcallbacks.schema import Row
from evalcallbacks.tasks.base import Task
from evalcallbacks.tasks.lm_eval.loader import TaskSpec, lm_eval_context, load_tasks
from evalcallbacks.tasks.lm_eval.metrics import define_metrics, grade_subtask
from evalcallbacks.tasks.lm_eval.requests import RequestAdapter, Response
from evalcallbacks.tasks.lm_eval.subtask import Subtask
from evalcallbacks.tasks.prompts import ChatFormat, print_first_prompt, validate_chat_arguments
from evalcallbacks.tasks.subsampling import sample_indices
from evalcallbacks.utils.io import compute_digest

if TYPE_CHECKING:
    from evalcallbacks.engine.language_model import LanguageModel
    from evalcallbacks.engine.text.tokenizer import TokenizerWrapper


class LMEval(Task):
    """Runs an lm-eval task, group or tag, with lm-eval's metric names. Each task of a group becomes an item type.

    Args:
        task: A name in lm-eval, the path of a YAML config, or a config dict.
        name: The task name. Defaults to the name in lm-eval.
        metric: The main metric. Defaults to the task's first metric.
        limit: The maximum number of items, sampled at random from all tasks of a group together.
        shots: The number of few-shot examples (lm-eval's `num_fewshot`). Defaults to the config's value.
        chat: Apply the tokenizer's chat template.
        chat_template_kwargs: Variables for the chat template (lm-eval's `chat_template_args`).
        system: The system prompt (lm-eval's `system_instruction`).
        max_new_tokens: The maximum length of a completion. Defaults to the config's `max_gen_toks`.
        overrides: Values that replace those of the config, such as `dataset_path`.
        include_path: A directory of additional task configs.
        seed: The seed for subsampling and sampled completions.
    """

    def __init__(
        self,
        task: TaskSpec,
        *,
        name: str | None = None,
        metric: str | None = None,
        limit: int | None = None,
        shots: int | None = None,
        chat: bool = False,
        chat_template_kwargs: dict[str, Any] | None = None,
        system: str | None = None,
        max_new_tokens: int | None = None,
        overrides: dict[str, Any] | None = None,
        include_path: str | Path | None = None,
        seed: int = 0,
    ) -> None:
        for argument, value, minimum in ("shots", shots, 0), ("max_new_tokens", max_new_tokens, 1), ("seed", seed, 0):
            if value is not None:
                validate_int(argument, value, minimum)
        self.name = name or ""
        self.metric = metric
        self.limit = limit
        self.shots = shots
        self.chat = chat
        self.chat_template_kwargs = chat_template_kwargs
        self.system = system
        self.max_new_tokens = max_new_tokens
        self.seed = seed
        self._source = (task, overrides, include_path)
        self._revisions: Row = {}
        self._load_subtasks()
        validate_chat_arguments(chat_template_kwargs, chat, self.name)

    def __getstate__(self) -> dict[str, Any]:
        """Omit lm-eval's objects, which cannot be pickled. `prepare` reloads them."""
        return self.__dict__ | {"_subtasks": [], "_requests": None}

    def _load_subtasks(self) -> None:
        with lm_eval_context():
            loaded = load_tasks(*self._source)
            documents = [(task, index) for task in loaded.tasks for index in range(len(task.eval_docs))]
            sampled = [documents[index] for index in sample_indices([None] * len(documents), self.limit, self.seed)]
            self._subtasks = [
                Subtask(task, [index for _, index in group], self.shots)
                for task, group in groupby(sampled, key=lambda document: document[0])
            ]
        self.name = self.name or loaded.name
        if self.shots and not any(subtask.shots for subtask in self._subtasks):
            raise SetupError(f"{self.name}: shots is {self.shots}, but the config sets num_fewshot=0. Omit shots.")
        self._is_group = len(loaded.tasks) > 1
        self._has_macro_metrics = bool(loaded.macro_metrics)
        self._tokenizer_key: tuple[str | None, str] | None = None
        self._build_requests(None)
        metrics = define_metrics(self._subtasks, loaded.macro_metrics)
        if self.metric is not None and self.metric not in metrics:
            raise SetupError(f"{self.name}: metric must be one of {', '.join(metrics)}, got {self.metric!r}.")
        self.metrics = sorted(metrics.values(), key=lambda metric: metric.name != self.metric)

    def _build_requests(self, chat_template: Any) -> None:
        with lm_eval_context():
            for subtask in self._subtasks:
                try:
                    subtask.build_items(self.system, chat_template)
                except Exception as error:
                    raise SetupError(f"lm-eval could not build the prompts of {subtask.name}: {error!r}") from error
        instances = (instance for subtask in self._subtasks for item in subtask.items for instance in item.instances)
        self._requests = RequestAdapter(instances, self.max_new_tokens, self.seed)

    def prepare(self, lm: LanguageModel) -> None:
        if not self._subtasks:
            self._load_subtasks()
        if (tokenizer_key := (lm.tokenizer.chat_template, lm.tokenizer.fingerprint)) == self._tokenizer_key:
            return
        if self.chat:
            chat_format = ChatFormat(lm.tokenizer, self.name, self.chat_template_kwargs)

            def apply_chat_template(messages: list[Row], add_generation_prompt: bool = True) -> str:
                if add_generation_prompt:
                    return chat_format.render_prompt(messages).text
                return chat_format.render_prompt(messages[:-1], str(messages[-1]["content"])).text

            self._build_requests(apply_chat_template)
        self._tokenizer_key = tokenizer_key
        self._revisions = self._find_revisions(lm.tokenizer)
        if not self._requests.documents:
            print_first_prompt(self.name, self._requests.instances[0].args[0], lm)

    def _find_revisions(self, tokenizer: TokenizerWrapper) -> Row:
        """Return the scoring rules whose first version gave other scores for this task, for the fingerprint."""
        text = "\n".join(prompt for prompts in self._requests.prompts.values() for prompt in prompts.values())
        may_reason = bool(text) and (tokenizer.has_reasoning_tags or START_TAG.search(text) is not None)
        revisions = {"reasoning_blocks": 1} if may_reason or self._requests.closes_reasoning else {}
        return revisions | ({"byte_fallback": 1} if tokenizer.uses_byte_fallback(text) else {})

    def get_requests(self) -> list[Request]:
        return self._requests.get_requests()

    def run(self, lm: LanguageModel) -> list[Response]:
        self.prepare(lm)
        return self._requests.compute_responses(lm)

    def grade(self, outputs: list[Response]) -> list[Row]:
        for instance, response in zip(self._requests.instances, outputs, strict=True):
            instance.resps = response.values
        responses = iter(outputs)
        rows = []
        with lm_eval_context():
            for subtask in self._subtasks:
                labels: Row = {"type": subtask.name} if self._is_group else {}
                if self._has_macro_metrics:
                    labels["weight"] = 1 / len(subtask.items)
                rows += [labels | row for row in grade_subtask(subtask, responses, self.metrics[0].name)]
        return rows

    def questions(self) -> list[Row]:
        with lm_eval_context():
            return [subtask.get_question(item) for subtask in self._subtasks for item in subtask.items]

    def fingerprint(self) -> dict[str, Any]:
        questions = self.questions()
        return {
            "task": type(self).__name__,
            "items": compute_digest([questions, [instance.args for instance in self._requests.instances]]),
            "count": len(questions),
            "versions": sorted({str(subtask.task.VERSION) for subtask in self._subtasks}),
            "shots": max(subtask.shots for subtask in self._subtasks),
            "chat": self.chat,
            "max_new_tokens": self.max_new_tokens,
            "seed": self.seed,
            **self._revisions,
        }
