"""`evalcallbacks train` and `train.py`: train the reference model on a text, and benchmark it during training."""

import math
import shlex
from argparse import ArgumentError
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities import rank_zero_only

from evalcallbacks.cli.chosen_tasks import create_perplexity_tasks, create_tasks
from evalcallbacks.cli.config_files import format_parser_error, instantiate_config
from evalcallbacks.cli.train_config import add_train_arguments, get_versions_directory, parse_train_config
from evalcallbacks.errors import SetupError
from evalcallbacks.integrations.lightning.benchmark import BenchmarkCallback
from evalcallbacks.tinylm.callbacks import ContaminationCallback, ProgressCallback, RunConfigCallback
from evalcallbacks.tinylm.checkpoints import PeriodicCheckpoint, read_checkpoint
from evalcallbacks.tinylm.data import TextData, resolve_text_path
from evalcallbacks.tinylm.module import TinyLM, select_precision, silence_lightning
from evalcallbacks.tinylm.run_directory import RunDirectory
from evalcallbacks.utils.console import print_message

CHECKPOINTS_PER_RUN = 12
PARSER_OPTIONS = {
    "prog": "evalcallbacks train",
    "usage": "%(prog)s [--config FILE] [--OPTION VALUE ...]",
    "description": "Train a small GPT and benchmark it during training. Without arguments, run a demo on stories.",
    "epilog": "Example: evalcallbacks train --data.path stories.txt --trainer.max_steps 3000",
    "exit_on_error": False,
}


class TrainCLI(LightningCLI):
    """Parses `argv` and instantiates the tasks, data module, model, callbacks and Trainer, in dependency order."""

    datamodule: TextData
    model: TinyLM

    def __init__(self, argv: list[str]) -> None:
        super().__init__(
            TinyLM,
            TextData,
            save_config_callback=None,
            seed_everything_default=0,
            parser_kwargs=dict(PARSER_OPTIONS),
            args=argv,
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        add_train_arguments(parser)

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        assert isinstance(args, list)
        self.config, self.checkpoint_path = parse_train_config(parser, args)

    def instantiate_classes(self) -> None:
        self.config_init = config = instantiate_config(self.parser, self.config)
        # Create the tasks first, so that an invalid item is reported before a large corpus is read.
        tasks = create_tasks(config.tasks, config.benchmark.tasks)
        checkpoint = read_checkpoint(self.checkpoint_path) if self.checkpoint_path else None
        seed = int(config.seed_everything)
        self.datamodule = data = config.data
        data.prepare(config.model.block_size, seed, checkpoint and checkpoint["hyper_parameters"]["tokenizer"])
        self.model = TinyLM(data.tokenizer, seed=seed, **config.model.as_dict())
        if checkpoint:
            self.model.validate_architecture(checkpoint)
        out_of_domain = data.out_of_domain and resolve_text_path(data.out_of_domain)
        tasks += create_perplexity_tasks(data.corpus.held_out_sections, out_of_domain, config.perplexity_tokens)
        self.run = self._select_run_directory(checkpoint)
        options = {**vars(config.benchmark), "tasks": tasks, "dirpath": self.run.path}
        with self.run.remove_on_setup_error():
            self.trainer = self._build_trainer(config, BenchmarkCallback("tokenizer", model="gpt", **options))

    def _select_run_directory(self, checkpoint: dict[str, Any] | None) -> RunDirectory:
        parent = get_versions_directory(self.config)
        run = self.checkpoint_path and RunDirectory.from_checkpoint(self.checkpoint_path)
        if run and checkpoint and get_versions_directory(self.parser.parse_path(run.config_path)) == parent:
            same_length = checkpoint["hyper_parameters"]["block_size"] == self.config.model.block_size
            held_out_sections = self.datamodule.corpus.held_out_sections
            if same_length and run.can_resume_in_place(checkpoint["global_step"], held_out_sections):
                return run
        return rank_zero_only(RunDirectory.create_next_version)(parent) or RunDirectory(
            parent
        )  # The other ranks write nothing.

    def _build_trainer(self, config: Namespace, benchmark: BenchmarkCallback) -> Trainer:
        options = dict(vars(config.trainer))
        options.pop("__path__", None)  # jsonargparse sets this if the section was loaded from a separate file.
        options["precision"] = options["precision"] or select_precision(options["accelerator"])
        if options["logger"] is not False:
            logger = TensorBoardLogger(self.run.path.parent, "", self.run.path.name, default_hp_metric=False)
            options["logger"] = [logger, *_to_list(options["logger"])]
        callbacks: list[Callback] = [
            RunConfigCallback(self.parser, self.config, self.run, self.datamodule),
            ContaminationCallback(benchmark, self.datamodule.corpus),
            benchmark,
            *_to_list(config.plateau),
        ]
        if not options["enable_progress_bar"]:
            callbacks.append(ProgressCallback())
        if options["enable_checkpointing"] is not False and not options["fast_dev_run"]:
            every_n_steps = config.checkpoint_every or math.ceil(options["max_steps"] / CHECKPOINTS_PER_RUN)
            callbacks.append(PeriodicCheckpoint(self.run.checkpoint_directory, every_n_steps))
        try:
            trainer = self._instantiate_trainer(options, callbacks)
        except Exception as error:  # An invalid value, an unavailable device or a missing package.
            raise SetupError(f"trainer: {error}") from error
        if not isinstance(trainer.strategy, SingleDeviceStrategy | DDPStrategy):
            raise SetupError("trainer.strategy: only single-device training and DDP are supported. Use ddp or auto.")
        return trainer


def main(argv: list[str]) -> int:
    """Run `evalcallbacks train` and return its exit status."""
    silence_lightning()
    try:
        cli = TrainCLI(argv)
    except ArgumentError as error:
        raise SetupError(f"{format_parser_error(error)}\nSee --help for the options.") from error
    with cli.run.remove_on_setup_error():
        cli.trainer.fit(cli.model, cli.datamodule, ckpt_path=cli.checkpoint_path, weights_only=True)
    if cli.trainer.is_global_zero and not cli.config.trainer.fast_dev_run:
        if cli.datamodule.path is None:
            print_message("These are demo scores of a tiny model on generated stories. Pass your text as --data.path.")
        print_message(f"HTML report: evalcallbacks report {shlex.quote(str(cli.run))}")
        if cli.trainer.loggers:
            print_message(f"Curves: tensorboard --logdir {shlex.quote(str(cli.run))}")
    return 0


def _to_list(value: Any) -> list[Any]:
    return [] if value is None or value is True else value if isinstance(value, list) else [value]
