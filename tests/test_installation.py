"""The installed package: wheel contents, dependencies, missing extras and public docstrings."""

import ast
import inspect
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from annotationlib import Format
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

import evalcallbacks
from evalcallbacks import LMEval
from evalcallbacks.cli.saved_models import TransformersCheckpoints
from evalcallbacks.errors import SetupError
from evalcallbacks.tasks.lm_eval import loader

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def run_command(*command, **options):
    process = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def list_files(directory):
    return {
        Path(parent, name).relative_to(directory)
        for parent, _, names in os.walk(directory, followlinks=True)
        for name in names
        if "__pycache__" not in parent
    }


@pytest.mark.slow
def test_the_wheel_contains_every_file_and_trains_outside_the_checkout(tmp_path):
    source, wheels, site, empty = (tmp_path / name for name in ("source", "wheels", "site", "empty"))
    # Build from a copy, because stale build output in the checkout could supply a file that pyproject.toml omits.
    for name in ("evalcallbacks", "configs"):
        shutil.copytree(ROOT / name, source / name, symlinks=True)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    pip = (sys.executable, "-m", "pip")
    offline_flags = ("--no-deps", "--no-index")
    run_command(*pip, "wheel", *offline_flags, "--no-build-isolation", "--wheel-dir", wheels, source)
    run_command(*pip, "install", *offline_flags, "--no-compile", "--target", site, *wheels.iterdir())
    assert list_files(site / "evalcallbacks") == list_files(source / "evalcallbacks")

    empty.mkdir()
    run_options = {"cwd": empty, "env": os.environ | {"PYTHONPATH": str(site)}}
    imported = run_command(sys.executable, "-c", "import evalcallbacks; print(evalcallbacks.__file__)", **run_options)
    assert Path(imported.strip()).is_relative_to(site)
    run_command(site / "bin" / "evalcallbacks", "train", "--trainer.max_steps", "2", **run_options)
    assert list(empty.glob("runs/**/*.ckpt"))


def test_the_required_packages_are_the_imported_ones():
    modules = set()
    for file in (ROOT / "evalcallbacks").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                modules |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.add(node.module.partition(".")[0])
    modules -= {*sys.stdlib_module_names, "evalcallbacks", "lm_eval", "transformers"}  # The last two are extras.
    modules.remove("triton")  # torch's CUDA builds install it, and scoring works without it.
    # Many packages share the `google` namespace.
    distributions = packages_distributions() | {"google": ["protobuf"]}
    imported = {distributions[module][0].lower().replace("_", "-") for module in modules}
    assert imported == {re.match(r"[\w-]+", line)[0] for line in PROJECT["dependencies"]}


@pytest.mark.parametrize(
    ("extra", "module", "use_extra"),
    [
        ("transformers", "transformers", lambda: TransformersCheckpoints("gpt2", None)),
        ("lm-eval", "lm_eval.utils", lambda: LMEval("piqa")),
    ],
)
def test_a_missing_extra_error_has_a_command_that_needs_no_checkout(monkeypatch, extra, module, use_extra):
    monkeypatch.setitem(sys.modules, module, None)
    loader._load_jinja_environment.cache_clear()
    with pytest.raises(SetupError) as error:
        use_extra()
    command = shlex.split(str(error.value).partition("Install it with: ")[2])
    assert command == [sys.executable, "-m", "pip", "install", *PROJECT["optional-dependencies"][extra]]


@pytest.mark.parametrize("public_name", evalcallbacks.__all__)
def test_a_public_docstring_documents_every_argument(public_name):
    public_object = getattr(evalcallbacks, public_name)
    assert public_object.__doc__
    if public_name == "SetupError":  # Built-in exceptions have no signature.
        return
    parameters = inspect.signature(public_object, annotation_format=Format.FORWARDREF).parameters
    docstring = f"{public_object.__doc__}\n{public_object.__init__.__doc__}"
    # A parameter has its own `Args:` entry, or is named in backticks.
    assert [name for name in parameters if not re.search(rf"^ *\**{name}:|`{name}`", docstring, re.MULTILINE)] == []
