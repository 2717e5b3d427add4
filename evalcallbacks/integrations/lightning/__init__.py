"""Callbacks for Lightning's `Trainer`, from either `lightning` or `pytorch_lightning`."""

import sys
from importlib import import_module


def _import_both_packages() -> None:
    """Import both packages, since the callbacks subclass both. The user may import either one later.

    Each package replaces the shared logger on import, so that of the package in use is restored.
    """
    used, other = sorted(["lightning.pytorch", "pytorch_lightning"], key=lambda name: name not in sys.modules)
    shared_globals = vars(import_module(f"{used}.utilities.rank_zero").rank_zero_module)
    saved_globals = dict(shared_globals)
    import_module(other)
    shared_globals.update(saved_globals)


_import_both_packages()
