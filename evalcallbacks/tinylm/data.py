"""The data module of `evalcallbacks train`, over a local text, a file on the Hugging Face Hub, or the demo corpus."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, Trainer
from numpy.typing import NDArray

from evalcallbacks.audit.contamination.items import find_contamination
from evalcallbacks.data.documents import END_OF_TEXT
from evalcallbacks.errors import SetupError, validate_int
from evalcallbacks.tasks.registry import create_built_in_tasks
from evalcallbacks.tinylm import story_generator
from evalcallbacks.tinylm.corpus import Corpus
from evalcallbacks.utils.console import print_message
from evalcallbacks.utils.io import compute_digest, get_or_build_file

HUB_PREFIX = "hf://datasets/"


class TextData(LightningDataModule):
    """The training data.

    Args:
        path: A text or JSON Lines file, a directory of them, or hf://datasets/OWNER/NAME/FILE. None: the demo corpus.
        out_of_domain: A text from another domain, on which perplexity is also measured.
        vocab_size: Vocabulary size of the BPE tokenizer that is trained on the text.
        batch_size: Sequences per batch on each device.
        cache_dir: Cache directory for tokenizers and token files.
    """

    trainer: Trainer

    def __init__(
        self,
        path: str | None = None,
        out_of_domain: str | None = None,
        vocab_size: int = 3_072,
        batch_size: int = 12,
        cache_dir: str = "runs/.cache",
    ) -> None:
        super().__init__()
        validate_int("data.batch_size", batch_size, 1)
        self.save_hyperparameters(ignore="cache_dir")
        self.path = path
        self.out_of_domain = out_of_domain
        self.vocab_size = vocab_size
        self.batch_size = batch_size
        self.cache_dir = Path(cache_dir).expanduser()
        self._start_state = {"step": 0, "window": 0}

    def prepare(self, block_size: int, seed: int, tokenizer: str | None = None) -> None:
        """Build the corpus and its token file. `tokenizer` is a checkpoint's tokenizer JSON; None trains a new one."""
        validate_int("model.block_size", block_size, 2)
        self.block_size = block_size
        self.seed = seed
        corpus_path = build_demo_corpus(self.cache_dir) if self.path is None else resolve_text_path(self.path)
        self.corpus = Corpus(corpus_path, self.cache_dir)
        self.tokenizer = tokenizer or self.corpus.load_tokenizer_json(self.vocab_size)
        self.token_count = len(self.corpus.load_tokens(self.tokenizer))
        if self.token_count < (required_count := (self.batch_size + 1) * block_size):
            raise SetupError(
                f"{self.corpus.path}: too short to train on. It has {self.token_count:,} tokens, and one batch needs "
                f"{required_count:,}. Provide more text, or reduce data.batch_size or model.block_size."
            )

    @property
    def windows_per_step(self) -> int:
        """The global batch size of one optimizer step."""
        return self.batch_size * self.trainer.accumulate_grad_batches * self.trainer.world_size

    def train_dataloader(self) -> Iterator[tuple[torch.Tensor, ...]]:
        """Return an infinite iterator of `(inputs, targets)`. Slicing the token file needs no worker processes."""
        sampler = WindowSampler(self.corpus.load_tokens(self.tokenizer), self.block_size, self.seed)
        start_index = self._start_state["window"]
        batches = sampler.iter_batches(self.batch_size, start_index, self.trainer.global_rank, self.trainer.world_size)
        pin_memory = self.trainer.strategy.root_device.type == "cuda"  # Makes the host-to-device copy asynchronous.
        return ((batch.pin_memory() if pin_memory else batch).unbind() for batch in batches)

    def state_dict(self) -> dict[str, Any]:
        """Return the next window index, which remains valid if a resume changes the world size or the batch size."""
        window_count = (self.trainer.global_step - self._start_state["step"]) * self.windows_per_step
        return {"step": self.trainer.global_step, "window": self._start_state["window"] + window_count}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._start_state = state_dict


class WindowSampler:
    """An infinite sequence of windows of `length + 1` tokens, with a new random offset and order in each epoch."""

    def __init__(self, tokens: NDArray[np.unsignedinteger], length: int, seed: int) -> None:
        self.tokens = np.asarray(tokens)
        self.length = length
        self.seed = seed
        self.windows_per_epoch = len(tokens) // length - 1
        self._epoch = -1

    def __getitem__(self, window_index: int) -> NDArray[np.unsignedinteger]:
        epoch, index = divmod(window_index, self.windows_per_epoch)
        if epoch != self._epoch:
            rng = np.random.default_rng([self.seed, epoch])
            self._epoch = epoch
            self._offsets = rng.permutation(self.windows_per_epoch) * self.length + rng.integers(self.length)
        return self.tokens[self._offsets[index] : self._offsets[index] + self.length + 1]

    def iter_batches(self, size: int, start_index: int, rank: int = 0, world_size: int = 1) -> Iterator[torch.Tensor]:
        """Yield the inputs and targets of `rank` as `[2, size, length]`. Batches are assigned to ranks round-robin."""
        for start in itertools.count(start_index + rank * size, world_size * size):
            rows = np.array([self[index] for index in range(start, start + size)], dtype=np.int64)
            yield torch.from_numpy(np.stack([rows[:, :-1], rows[:, 1:]]))


def resolve_text_path(path: str) -> Path:
    """Return the local path of a text. A file on the Hugging Face Hub is downloaded first."""
    if not path.startswith(HUB_PREFIX):
        return Path(path).expanduser()
    from huggingface_hub import hf_hub_download

    if len(parts := path.removeprefix(HUB_PREFIX).split("/", 2)) < 3:
        raise SetupError(f"{path}: the path must name one file of the dataset, as {HUB_PREFIX}OWNER/NAME/FILE.")
    print_message(f"Downloading {path}")
    try:
        return Path(hf_hub_download("/".join(parts[:2]), parts[2], repo_type="dataset"))
    except Exception as error:  # The exception types differ between releases and have no common base class.
        raise SetupError(f"{path}: the download failed ({error}). Pass a local copy as --data.path.") from error


def build_demo_corpus(cache_dir: Path) -> Path:
    """Return the cached demo corpus file: one generated story per line, except those that match a built-in item."""
    tasks = create_built_in_tasks()

    def write_stories(file: Path) -> None:
        stories = list(story_generator.generate_stories())
        while True:  # Each search finds only one occurrence of an item.
            file.write_text("".join(f"{story}{END_OF_TEXT}\n" for story in stories), encoding="utf-8")
            results = find_contamination(tasks, file).values()
            if not (leaked_lines := {match.line for result in results for match in result.leaked.values()}):
                break
            stories = [story for line, story in enumerate(stories, 1) if line not in leaked_lines]

    sources = [Path(story_generator.__file__), *sorted(story_generator.DATA_DIRECTORY.rglob("*.*"))]
    cache_key = compute_digest([[file.read_text("utf-8") for file in sources], [task.questions() for task in tasks]])
    return get_or_build_file(cache_dir / f"stories-{cache_key}.txt", write_stories)
