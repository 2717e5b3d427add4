"""Copies the files of a run into and out of the repository, with a placeholder for their absolute directory."""

import shutil
from pathlib import Path

import torch

SNAPSHOT_DIRECTORY = Path(__file__).parent / "v0_1"
PLACEHOLDER = "/SNAPSHOT_ROOT"


def save_snapshot(name):
    """Store the working directory as the snapshot `name`."""
    shutil.rmtree(SNAPSHOT_DIRECTORY / name, ignore_errors=True)
    _copy_with_replacement(Path.cwd(), SNAPSHOT_DIRECTORY / name, str(Path.cwd()), PLACEHOLDER)


def restore_snapshot(name):
    """Recreate the snapshot `name` as if it had been written in the working directory."""
    _copy_with_replacement(SNAPSHOT_DIRECTORY / name, Path.cwd(), PLACEHOLDER, str(Path.cwd()))


def get_key_names(document):
    """The keys of a JSON document, at every level."""
    if isinstance(document, dict):
        return set(document) | get_key_names(list(document.values()))
    return set().union(*map(get_key_names, document)) if isinstance(document, list) else set()


def _copy_with_replacement(source_directory, target_directory, old, new):
    def copy_file(source, target):
        if Path(source).suffix in (".ckpt", ".pt"):
            torch.save(_replace_strings(torch.load(source, weights_only=True), old, new), target)
        else:
            Path(target).write_bytes(Path(source).read_bytes().replace(old.encode(), new.encode()))

    shutil.copytree(source_directory, target_directory, copy_function=copy_file, dirs_exist_ok=True)


def _replace_strings(value, old, new):
    if type(value) is dict:
        return {key: _replace_strings(entry, old, new) for key, entry in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_replace_strings(entry, old, new) for entry in value)
    return value.replace(old, new) if isinstance(value, str) else value
