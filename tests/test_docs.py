"""The code blocks of the README and the docs. Each page's Python blocks share a namespace."""

import re
import shlex
import shutil
from pathlib import Path

import jupytext
import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib import pyplot

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIALS = sorted(ROOT.glob("docs/tutorials/*.md"))
SHRINK = ["scale=0.02", "trials=1", "theory=cheap", "figures=false"]
# Commands that other tests run: the presets, the launchers, and --help.
ELSEWHERE = re.compile(r"^nnrmt experiment=\w+$|hydra/launcher=|--help")
# In place of the constants that a page sets in its first block. The rest runs as it is written.
SMALL = {
    "first": {"N": 40, "TRIALS": 2},
    "own_network": {"N": 20, "WIDEST": 256, "TRIALS": 2},
    "fine_tuning": {"MODEL": "tiny_bert", "SUBJECTS": 1},
    "layers": {"DEPTH": 2},
    "features": {"N": 20, "DIM": 4, "WIDTH": 24, "STEPS": 8, "TRIALS": 1},
    "physics": {"POINTS": 24, "STEPS": 20},
    "sweep": {},
    "whole_data": {"ORIGINALS": 24, "WIDTH": 8},
}


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def links(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    return re.findall(r"\]\((?!https?:|#)([^)#\s]+)[^)]*\)", prose)


@pytest.fixture
def users_files(here):
    for example in ROOT.glob("experiments/*.py"):
        shutil.copy(example, here)
    x, y = np.random.default_rng(0).normal(size=(30, 4, 4)), np.arange(30) % 2
    pd.DataFrame(x[:, 0], columns=list("abcd")).assign(species=y).to_csv("table.csv", index=False)
    np.save("images.npy", x)
    np.savetxt("labels.txt", y)
    np.savez("mnist.npz", x_train=x, y_train=y)


def save_a_tiny_bert(folder, text):
    """With random weights, and a tokenizer that knows the words of the text."""
    transformers = pytest.importorskip("transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted({*re.findall("[a-z]+", text)})]
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(words), num_hidden_layers=1, **sizes)
    transformers.BertModel(config).save_pretrained(folder)
    transformers.BertTokenizer({word: k for k, word in enumerate(words)}).save_pretrained(folder)


@pytest.fixture
def follow(command, monkeypatch):
    """Does what a page says. `constants` replace those of its first block."""

    def shell(code):
        for line in code.replace("\\\n", " ").splitlines():
            program, *arguments = shlex.split(line, comments=True) or [""]
            if program == "nnrmt" and not ELSEWHERE.search(shlex.join([program, *arguments])):
                on_a_folder = arguments[:1] in (["summarize"], ["repeat"])
                outcome = command("", *arguments, *SHRINK * (not on_a_folder), folder=None)
                assert outcome.status == 0, f"{line}\n{outcome.err}"

    def run(page, **constants):
        namespace = {}
        torch.manual_seed(0)
        for language, code in blocks(page):
            if language == "sh":
                shell(code)
            elif language == "python":
                exec(compile(code, page.name, "exec"), namespace)
                assert constants.keys() <= namespace.keys()
                namespace |= constants

    monkeypatch.setattr(pyplot, "show", lambda: None)
    pyplot.close("all")
    yield run
    pyplot.close("all")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_on_a_page_runs(page, follow, users_files):
    follow(page, **SMALL.get(page.stem, {}))


@pytest.mark.parametrize("page", TUTORIALS, ids=lambda page: page.name)
def test_a_tutorial_runs_and_draws_the_figures_that_it_shows(page, follow):
    if folder := SMALL[page.stem].get("MODEL"):
        save_a_tiny_bert(folder, page.read_text("utf-8"))
    follow(page, **SMALL[page.stem])
    figures = {f"../images/{page.stem}_{k}.png": pyplot.figure(k) for k in pyplot.get_fignums()}
    assert list(figures) == [link for link in links(page) if link.endswith(".png")]
    assert all(axes.has_data() for figure in figures.values() for axes in figure.axes)


@pytest.mark.parametrize("page", TUTORIALS, ids=lambda page: page.name)
def test_a_tutorial_is_a_notebook_with_a_cell_for_each_block(page):
    cells = [cell.source for cell in jupytext.read(page).cells if cell.cell_type == "code"]
    magic = {"python": "", "sh": "%%sh\n"}
    assert cells == [magic[language] + code.rstrip() for language, code in blocks(page)]


def test_the_links_lead_somewhere():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
    targets = [page.parent / link for page in pages for link in links(page)]
    assert [target for target in targets if not target.exists()] == []


def test_the_gallery_shows_every_preset():
    presets = sorted(path.stem for path in ROOT.glob("experiments/*.yaml"))
    figures = [link for link in links(ROOT / "docs/gallery.md") if link.endswith(".png")]
    assert sorted(Path(figure).stem for figure in figures) == presets
