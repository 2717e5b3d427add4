"""Benchmark a language model while it trains, see where each score saturates, and stop on a plateau.

Public names are imported lazily, so that reading results does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from evalcallbacks.audit.item_checks import check_items as check_items
    from evalcallbacks.audit.item_generation import make_items as make_items
    from evalcallbacks.engine.backends.kv_cache import CacheAdapter as CacheAdapter
    from evalcallbacks.engine.language_model import LanguageModel as LanguageModel
    from evalcallbacks.errors import SetupError as SetupError
    from evalcallbacks.evaluation.runner import evaluate as evaluate
    from evalcallbacks.integrations.lightning.benchmark import BenchmarkCallback as BenchmarkCallback
    from evalcallbacks.integrations.lightning.best_checkpoint import BestCheckpoint as BestCheckpoint
    from evalcallbacks.integrations.lightning.plateau import PlateauStopping as PlateauStopping
    from evalcallbacks.integrations.lightning.stopping import ForgettingStopping as ForgettingStopping
    from evalcallbacks.schema import Estimate as Estimate
    from evalcallbacks.schema import Metric as Metric
    from evalcallbacks.schema import Result as Result
    from evalcallbacks.stats.saturation.classification import saturation as saturation
    from evalcallbacks.stats.saturation.verdict import Verdict as Verdict
    from evalcallbacks.tasks.base import Task as Task
    from evalcallbacks.tasks.code.check import CodeCheck as CodeCheck
    from evalcallbacks.tasks.generation import PassAtK as PassAtK
    from evalcallbacks.tasks.generation import Probes as Probes
    from evalcallbacks.tasks.judge.task import Judge as Judge
    from evalcallbacks.tasks.lm_eval.task import LMEval as LMEval
    from evalcallbacks.tasks.multiple_choice import HellaSwagTiny as HellaSwagTiny
    from evalcallbacks.tasks.multiple_choice import MultipleChoice as MultipleChoice
    from evalcallbacks.tasks.perplexity import Perplexity as Perplexity
    from evalcallbacks.training.tracker import Tracker as Tracker

_MODULE_BY_NAME = {
    "BenchmarkCallback": "integrations.lightning.benchmark",
    "BestCheckpoint": "integrations.lightning.best_checkpoint",
    "CacheAdapter": "engine.backends.kv_cache",
    "CodeCheck": "tasks.code.check",
    "Estimate": "schema",
    "ForgettingStopping": "integrations.lightning.stopping",
    "Judge": "tasks.judge.task",
    "LMEval": "tasks.lm_eval.task",
    "LanguageModel": "engine.language_model",
    "Metric": "schema",
    "Result": "schema",
    "SetupError": "errors",
    "HellaSwagTiny": "tasks.multiple_choice",
    "MultipleChoice": "tasks.multiple_choice",
    "PassAtK": "tasks.generation",
    "PlateauStopping": "integrations.lightning.plateau",
    "Perplexity": "tasks.perplexity",
    "Probes": "tasks.generation",
    "Task": "tasks.base",
    "Tracker": "training.tracker",
    "Verdict": "stats.saturation.verdict",
    "check_items": "audit.item_checks",
    "evaluate": "evaluation.runner",
    "make_items": "audit.item_generation",
    "saturation": "stats.saturation.classification",
}

__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
