"""Runs every Python block of the manual, page by page, on a tiny model and a few steps."""

import functools
import re
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from torch.nn import functional as F

import evalcallbacks
from evalcallbacks.tasks import builtin_items
from tests.support.tiny_models import TEXT, CustomGPT, build_seeded, build_tiny_tokenizer

ROOT = Path(__file__).parents[1]
PAGES = sorted(
    [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.md"), *ROOT.glob("benchmarks/*.md")]
)
BLOCK = re.compile(r'^(<!-- external -->\n)?```(\w*)(?: title="(.+)")?\n((?:.*\n)*?)```', re.MULTILINE)
STEPS = 2


class Module(LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return F.cross_entropy(self.model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

    def train_dataloader(self):
        ids = torch.tensor(build_tiny_tokenizer().encode(" ".join(TEXT)).ids)
        return torch.utils.data.DataLoader(ids.unfold(0, 33, 4), batch_size=4)


def list_cases():
    for page in PAGES:
        blocks = [block for block in BLOCK.findall(page.read_text()) if block[1] == "python"]
        if any(not external for external, *_ in blocks):
            yield pytest.param(page, False, id=page.name)
        if any(external for external, *_ in blocks):
            yield pytest.param(page, True, id=f"{page.name}-external", marks=pytest.mark.external)


@pytest.fixture
def shorten_runs(monkeypatch, tmp_path):
    """Short runs on the CPU, with a few of the built-in probes."""
    original_init = Trainer.__init__

    @functools.wraps(original_init)
    def init_with_few_steps(trainer, **settings):
        original_init(trainer, **settings | {"max_steps": STEPS, "accelerator": "cpu", "enable_progress_bar": False})

    monkeypatch.setattr(Trainer, "__init__", init_with_few_steps)
    (tmp_path / "probes.jsonl").write_text("\n".join(builtin_items.PROBES.read_text().splitlines()[::20]))
    monkeypatch.setattr(builtin_items, "PROBES", tmp_path / "probes.jsonl")
    (tmp_path / "page").mkdir()
    monkeypatch.chdir(tmp_path / "page")


@pytest.mark.usefixtures("shorten_runs")
@pytest.mark.parametrize(("page", "with_external"), list(list_cases()))
def test_the_snippets_run(page, with_external):
    model, text = build_seeded(CustomGPT), page.read_text()
    names, executed_count = (
        {"__name__": "snippet", "tokenizer": build_tiny_tokenizer(), "model": model, "module": Module(model)},
        0,
    )
    for block in BLOCK.finditer(text):
        external, language, title, code = block.groups()
        if title:
            Path(title).write_text(code)
        elif language == "python" and (with_external or not external):
            exec(compile("\n" * text.count("\n", 0, block.start(4)) + code, page, "exec"), names)
            executed_count += 1
    assert executed_count


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_scripts_exist(page):
    text = re.sub(BLOCK, "", page.read_text())
    links = [page.parent / target for target in re.findall(r"\]\((?!https?:)([^)#]+)", text)]
    scripts = [
        ROOT / name for name in re.findall(r"\b(?:benchmarks|examples|tests)/[\w/]+\.(?:py|sh)\b", page.read_text())
    ]
    scripts += [ROOT / "benchmarks" / f"{name}.py" for name in re.findall(r"-m benchmarks\.(\w+)", page.read_text())]
    assert [path for path in links + scripts if not path.exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_anchors_exist(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)\)", page.read_text()):
        headings = re.findall(r"^#+ (.+)", (page.parent / target if target else page).read_text(), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_modules_that_the_architecture_names_exist():
    paths = re.findall(r"`([\w/]+(?:/|\.py))`", (ROOT / "ARCHITECTURE.md").read_text())
    assert paths
    assert [path for path in paths if not ((ROOT / "evalcallbacks" / path).exists() or (ROOT / path).exists())] == []


def test_the_reference_names_every_export():
    reference = (ROOT / "docs" / "reference.md").read_text()
    assert [name for name in evalcallbacks.__all__ if not re.search(rf"`{name}\b", reference)] == []
