"""An Optuna sweep over the learning rate of nanogpt.py, pruned on a benchmark made from held-out text.

    python examples/sweep.py stories.txt

It ends by comparing the two best runs, which tells whether the winner is really ahead. It needs `pip install optuna`.
"""

import subprocess
import sys
from pathlib import Path

import lightning as L
import optuna
from nanogpt import Characters, LitGPT, batches, parser

from evalcallbacks import BenchmarkCallback, MultipleChoice, make_items


def main(argv=None):
    options = parser(__doc__, steps=1_000)
    options.add_argument("--trials", type=int, default=12)
    options.add_argument("--items", type=int, default=500)
    args = options.parse_args(argv)

    text = args.text.read_text(encoding="utf-8")
    tokenizer, split = Characters(text), len(text) * 9 // 10
    held_out = Path("sweep/held_out.txt")
    held_out.parent.mkdir(exist_ok=True)
    held_out.write_text(text[split:], encoding="utf-8")
    endings = MultipleChoice(make_items(held_out, count=args.items), name="endings")

    def objective(trial):
        def report(step, results):
            trial.report(results["endings"].metrics["accuracy"].value, step)
            if step < args.steps and trial.should_prune():
                raise optuna.TrialPruned

        L.seed_everything(0)
        lr = trial.suggest_float("lr", 1e-5, 1e-2, log=True)
        module = LitGPT(len(tokenizer.characters), args.width, args.layers, lr=lr)
        benchmark = BenchmarkCallback(tokenizer, [endings], every_n_steps=max(args.steps // 5, 1), on_result=report)
        trainer = L.Trainer(max_steps=args.steps, default_root_dir="sweep", callbacks=[benchmark])
        trainer.fit(module, batches(text[:split], tokenizer))
        trial.set_user_attr("run", str(benchmark.folder))
        return trainer.callback_metrics["endings/accuracy"].item()

    # The first trials run to their end, and no trial is pruned on its untrained weights.
    pruner = optuna.pruners.MedianPruner(n_startup_trials=2, n_warmup_steps=1)
    study = optuna.create_study(direction="maximize", pruner=pruner, sampler=optuna.samplers.TPESampler(seed=0))
    study.optimize(objective, n_trials=args.trials)

    finished = study.get_trials(states=[optuna.trial.TrialState.COMPLETE])
    runs = [trial.user_attrs["run"] for trial in sorted(finished, key=lambda trial: trial.value)[-2:]]
    subprocess.run([sys.executable, "-m", "evalcallbacks", "compare", *runs], check=True)
    return study


if __name__ == "__main__":
    main()
