"""Scores public models on the built-in items, to show that the items distinguish them.

python -m benchmarks.built_in_items [MODEL ...] [--tasks hellaswag_tiny probes pass_at_5]
"""

import argparse

from evalcallbacks import evaluate
from evalcallbacks.tasks.registry import create_built_in_tasks
from tests.support.public_models import MODELS, load_model


def main() -> None:
    tasks = {task.name: task for task in create_built_in_tasks()}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--tasks", nargs="+", choices=list(tasks), default=list(tasks))
    options = parser.parse_args()
    for name in options.models:
        for result in evaluate(*load_model(name), [tasks[task] for task in options.tasks]).values():
            main_metric = result.main.name
            score = result.metrics[main_metric]
            types = ", ".join(
                f"{item_type} {scores[main_metric].value:.2f}" for item_type, scores in result.by_type.items()
            )
            print(f"{name} {result.task}: {score.value:.3f} ({score.low:.3f} to {score.high:.3f}); {types}", flush=True)


if __name__ == "__main__":
    main()
