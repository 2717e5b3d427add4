"""Declares, parses and validates the config of `evalcallbacks train`."""

from collections.abc import Iterator
from pathlib import Path

from jsonargparse import Namespace
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser

from evalcallbacks import BenchmarkCallback, PlateauStopping
from evalcallbacks.cli.chosen_tasks import DEFAULT_PERPLEXITY_TOKENS, TASK_NAME_HELP
from evalcallbacks.cli.config_files import find_config, read_config
from evalcallbacks.errors import SetupError, validate_int
from evalcallbacks.tasks.registry import BUILT_IN_TASKS
from evalcallbacks.tinylm.checkpoints import find_checkpoints
from evalcallbacks.tinylm.data import TextData
from evalcallbacks.tinylm.module import TinyLM
from evalcallbacks.tinylm.run_directory import RunDirectory

TRAINER_DEFAULTS = {
    "max_steps": 960,
    "devices": 1,
    "default_root_dir": "runs",
    "log_every_n_steps": 10,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}
_EPOCH_OPTIONS = ("max_epochs", "min_epochs", "limit_train_batches", "overfit_batches")
_PATH_OPTIONS = ("path", "out_of_domain", "cache_dir", "default_root_dir", "items", "examples", "prompts", "text")


def add_train_arguments(parser: LightningArgumentParser) -> None:
    """Add all options of `evalcallbacks train` to `parser`."""
    add = parser.add_argument
    add("--name", type=str | None, help="Name of the run directory. Defaults to the stem of data.path, or demo.")
    add("--tasks", type=str, nargs="+", help=f"Replaces the default tasks: {TASK_NAME_HELP}.")
    add(
        "--perplexity_tokens",
        type=int,
        default=DEFAULT_PERPLEXITY_TOKENS,
        help="Maximum tokens scored per perplexity text.",
    )
    add("--plateau", type=PlateauStopping | None, help="Early stopping on a plateau, e.g. --plateau.min_gain 0.02.")
    add("--checkpoint_every", type=int | None, help="Steps between checkpoints. Defaults to trainer.max_steps / 12.")
    add("--ckpt_path", type=str | None, help="Resume a checkpoint, a run directory, or the `last` run of --name.")
    add_class = parser.add_class_arguments
    add_class(TextData, "data")
    add_class(TinyLM, "model", skip={"tokenizer", "seed"}, instantiate=False)
    add_class(BenchmarkCallback, "benchmark", skip={"tokenizer", "model", "dirpath"}, instantiate=False)
    parser.add_lightning_class_args(Trainer, "trainer")
    parser.set_defaults({f"trainer.{name}": value for name, value in TRAINER_DEFAULTS.items()})


def parse_train_config(parser: LightningArgumentParser, argv: list[str]) -> tuple[Namespace, Path | None]:
    """Return the config and the checkpoint to resume, if any. On a resume, `argv` overrides the run's saved config."""
    argv = list(_resolve_config_paths(argv))
    config = parser.parse_args(argv)
    checkpoint_path = _find_resume_checkpoint(config)
    if checkpoint_path is not None and (run := RunDirectory.from_checkpoint(checkpoint_path)):
        config = parser.parse_args(["--config", str(run.config_path), *argv])
    config.name = _get_run_name(config)
    config.ckpt_path = None
    _validate_config(config)
    _make_paths_absolute(config)
    return config, checkpoint_path


def get_versions_directory(config: Namespace) -> Path:
    """Return `<default_root_dir>/<name>`, the parent of the `version_<n>` run directories."""
    return Path(config.trainer.default_root_dir or ".").expanduser().absolute() / _get_run_name(config)


def _get_run_name(config: Namespace) -> str:
    return str(config.name or Path(config.data.path or "demo").absolute().name.split(".")[0] or "text")


def _resolve_config_paths(argv: list[str]) -> Iterator[str]:
    arguments = iter(part for arg in argv for part in (arg.split("=", 1) if arg.startswith("--config=") else [arg]))
    for argument in arguments:
        yield argument
        if argument in ("-c", "--config") and (name := next(arguments, None)) is not None:
            read_config(file := find_config(name))  # The parser's own error would not name the file.
            yield str(file)


def _find_resume_checkpoint(config: Namespace) -> Path | None:
    if config.ckpt_path == "last":
        run = RunDirectory.find_latest(get_versions_directory(config))
        path = run.checkpoint_directory if run else None
    else:
        path = None if config.ckpt_path is None else Path(config.ckpt_path).expanduser()
    return list(find_checkpoints(path).values())[-1] if path else None


def _validate_config(config: Namespace) -> None:
    for name in _EPOCH_OPTIONS:
        if config.trainer[name]:
            raise SetupError(f"trainer.{name} is not supported: the data loader is infinite. Use trainer.max_steps.")
    if config.trainer.gradient_clip_val:
        raise SetupError("trainer.gradient_clip_val is not supported. Use model.max_gradient_norm.")
    for name in ("trainer.max_steps", "trainer.accumulate_grad_batches", "checkpoint_every", "perplexity_tokens"):
        if config[name] is not None:
            validate_int(name, config[name], 1)
    if not 0 <= config.seed_everything < 2**32:
        raise SetupError(f"seed_everything must be in [0, {2**32 - 1}], got {config.seed_everything}.")
    for name in ("data.path", "name"):
        if config[name] is not None and not config[name].strip():
            raise SetupError(f"{name} must not be empty. Pass a value or omit the option.")


def _make_paths_absolute(config: Namespace) -> None:
    """Make the saved config independent of the working directory."""
    task_arguments = [task.init_args for task in config.benchmark.tasks or () if "init_args" in task]
    for section in (config.data, config.trainer, *task_arguments):
        for name in _PATH_OPTIONS:
            if isinstance(value := section.get(name), str) and (name.endswith("_dir") or Path(value).exists()):
                section[name] = str(Path(value).expanduser().absolute())
    for index, name in enumerate(config.tasks or ()):
        if name not in BUILT_IN_TASKS and Path(name).exists():
            config.tasks[index] = str(Path(name).absolute())
