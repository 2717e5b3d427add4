"""What one evaluation of the built-in tasks dispatches under bf16 autocast with an accelerator's batch limits.

    python -m benchmarks.operator_counts

The counts do not depend on the device or the hidden size, so narrow models run on the CPU. Views launch no kernel and
are not counted as operators. Evaluations 1, 2, 8, 32 and so on run the full parity check.
"""

from collections import Counter
from functools import partial
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.against_loops import VOCABULARY, train_story_tokenizer
from evalcallbacks import LanguageModel
from evalcallbacks.engine.model.distributed import ExecutionContext
from evalcallbacks.engine.planning.limits import get_batch_limits
from evalcallbacks.evaluation.runner import TaskRunner
from evalcallbacks.tasks.registry import create_built_in_tasks
from evalcallbacks.tinylm.model import GPT
from tests.support.tiny_models import CustomGPT

TRAINING_BATCH_TOKENS = 16_384
REFERENCE_HIDDEN_SIZE = 320


class OperatorCounter(TorchDispatchMode):
    def __init__(self, model):
        super().__init__()
        self.operators, self.casts = Counter(), Counter()
        self._weight_names = {weight.data_ptr(): name for name, weight in model.named_parameters()}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not (operator.is_view or operator is torch.ops.aten._unsafe_view.default):
            self.operators[operator.name()] += 1
        if operator is torch.ops.aten._to_copy.default and args[0].data_ptr() in self._weight_names:
            self.casts[self._weight_names[args[0].data_ptr()]] += 1
        return operator(*args, **kwargs or {})


def get_accelerator_limits(device, hidden_size, *args):
    return get_batch_limits(torch.device("cuda"), REFERENCE_HIDDEN_SIZE, *args)


def print_counts(name, model, embedding, tokenizer):
    autocast = partial(torch.autocast, "cpu", torch.bfloat16, cache_enabled=False)
    lm = LanguageModel(model, tokenizer, execution_context=ExecutionContext(autocast=autocast))
    lm.token_budget = TRAINING_BATCH_TOKENS
    runner = TaskRunner(lm, create_built_in_tasks())
    forward_passes = []
    embedding.register_forward_hook(lambda *_: forward_passes.append(None))
    for evaluation in range(1, 4):
        forward_passes.clear()
        with OperatorCounter(model) as counter:
            runner.run(evaluation, strict=True)
        print(
            f"{name}, {lm.way}, evaluation {evaluation}: {len(forward_passes)} forward passes, "
            f"{counter.operators.total():,} operators, {counter.casts.total():,} weight casts "
            f"(at most {max(counter.casts.values())} per weight)"
        )


if __name__ == "__main__":
    torch.manual_seed(0)
    tokenizer = train_story_tokenizer()
    reference, custom = GPT(VOCABULARY, 16, 7, 1, 256), CustomGPT(VOCABULARY, 16, 12, 1, 256)
    with patch("evalcallbacks.engine.planning.limits.get_batch_limits", get_accelerator_limits):
        print_counts("tinylm, 7 layers", reference, reference.embedding, tokenizer)
        print_counts("custom GPT, 12 layers", custom, custom.tokens, tokenizer)
