"""The checkpoint sources of `evalcallbacks eval`: tinylm checkpoints and transformers models."""

import re
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn

from evalcallbacks.errors import SetupError, make_missing_package_error
from evalcallbacks.tinylm.checkpoints import find_checkpoints, read_checkpoint
from evalcallbacks.tinylm.module import TinyLM
from evalcallbacks.tinylm.run_directory import RunDirectory
from evalcallbacks.training.checkpoints import CheckpointSource

_ARCHITECTURE_KEYS = ("tokenizer", "width", "layers", "heads", "block_size")


class SavedModel(CheckpointSource, Protocol):
    """A checkpoint source with its model, its tokenizer and the settings of its training run."""

    name: str
    model: nn.Module
    tokenizer: Any
    precision: str = "32-true"
    #: The tokens in a training batch, which bound the batch size of an evaluation.
    token_budget: int | None = None
    run: RunDirectory | None = None


def open_saved_model(source: str, step: int | None) -> SavedModel:
    """Open a path or a Hugging Face Hub name, restricted to `step` if that is given."""
    path = Path(source).expanduser()
    if path.is_dir():
        if (path / "config.json").is_file() or any(path.glob("checkpoint-*/config.json")):
            return TransformersCheckpoints(str(path), step)
    # A mistyped local path such as `runs/dmeo` is not a Hub name.
    elif re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source) and path.suffix != ".ckpt" and not Path(path.parts[0]).exists():
        return TransformersCheckpoints(source, step)
    return TinyLMCheckpoints(path, step)


class TinyLMCheckpoints(SavedModel):
    """A checkpoint of `evalcallbacks train`, or a directory of them."""

    def __init__(self, path: Path, step: int | None) -> None:
        self._files = find_checkpoints(path)
        self.steps = _select_steps(list(self._files), step, path)
        last_file = self._files[self.steps[-1]]
        checkpoint = read_checkpoint(last_file)
        self._module = TinyLM.from_checkpoint(checkpoint)
        self.name = path.resolve().stem
        self.model = self._module.gpt
        self.tokenizer = self._module.tokenizer
        self.precision = checkpoint["precision"]
        self.run = RunDirectory.from_checkpoint(last_file)
        self.token_budget = checkpoint["datamodule_hyper_parameters"]["batch_size"] * self._module.gpt.block_size
        for file in (self._files[step] for step in self.steps):
            hyperparameters = read_checkpoint(file)["hyper_parameters"]
            if any(hyperparameters[key] != checkpoint["hyper_parameters"][key] for key in _ARCHITECTURE_KEYS):
                raise SetupError(f"{file} and {last_file} hold different models or tokenizers. Evaluate each alone.")

    def load_weights(self, step: int) -> tuple[int | None, float | None]:
        checkpoint = read_checkpoint(self._files[step])
        self._module.load_state_dict(checkpoint["state_dict"])
        token_count = checkpoint["TextData"]["window"] * self._module.gpt.block_size
        optimizer_states = checkpoint.get("optimizer_states")
        return token_count, optimizer_states[0]["param_groups"][0]["lr"] if optimizer_states else None


class TransformersCheckpoints(SavedModel):
    """A Hub name, a saved model's directory, or the output directory of a transformers `Trainer`."""

    def __init__(self, source: str, step: int | None) -> None:
        try:
            import transformers
        except ImportError as error:
            raise make_missing_package_error(source, "transformers>=5", error) from error
        path = Path(source)
        checkpoints = {
            int(match[1]): str(directory)
            for directory in [path.resolve(), *path.glob("checkpoint-*/")]
            if (match := re.fullmatch(r"checkpoint-(\d+)", directory.name))
        }
        self._sources = dict(sorted(checkpoints.items())) or {step or 0: source}
        self.name = path.resolve().name
        self.steps = _select_steps(list(self._sources), step, path)
        self._loaded_source = self._sources[self.steps[0]]
        self.model = _load_pretrained(transformers.AutoModelForCausalLM, self._loaded_source, dtype=torch.float32)
        has_tokenizer = Path(self._loaded_source, "tokenizer_config.json").is_file()
        self.tokenizer = _load_pretrained(transformers.AutoTokenizer, self._loaded_source if has_tokenizer else source)

    def load_weights(self, step: int) -> tuple[int | None, float | None]:
        if self._sources[step] != self._loaded_source:
            self._loaded_source = self._sources[step]
            model = _load_pretrained(type(self.model), self._loaded_source, dtype=torch.float32)
            self.model.load_state_dict(model.state_dict())
        return None, None


def _load_pretrained(loader: Any, source: str, **options: Any) -> Any:
    try:
        return loader.from_pretrained(source, trust_remote_code=False, **options)
    except Exception as error:  # The Hub, the file formats and each architecture raise their own types.
        cause = str(error).partition("\n")[0]
        raise SetupError(f"{source}: no run or checkpoint, and transformers cannot load it: {cause}") from error


def _select_steps(steps: list[int], step: int | None, path: Path) -> list[int]:
    if step is not None and step not in steps:
        raise SetupError(f"{path} has no checkpoint of step {step}. Its steps: {', '.join(map(str, steps))}.")
    return steps if step is None else [step]
