"""The code blocks of the README and the docs. Each page's Python blocks share a namespace."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SHRINK = ["scale=0.02", "trials=1", "figures=false"]
# Commands that other tests run: the presets, the launchers, and --help.
ELSEWHERE = re.compile(r"^nnrmt experiment=\w+$|hydra/launcher=|--help")


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.fixture
def users_files(here):
    for example in ROOT.glob("experiments/*.py"):
        shutil.copy(example, here)
    x, y = np.random.default_rng(0).normal(size=(30, 4, 4)), np.arange(30) % 2
    pd.DataFrame(x[:, 0], columns=list("abcd")).assign(species=y).to_csv("table.csv", index=False)
    np.save("images.npy", x)
    np.savetxt("labels.txt", y)
    np.savez("mnist.npz", x_train=x, y_train=y)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_on_a_page_runs(page, command, users_files):
    namespace = {}
    torch.manual_seed(0)
    for language, code in blocks(page):
        if language == "python":
            exec(compile(code, page.name, "exec"), namespace)
        for line in code.replace("\\\n", " ").splitlines() if language == "sh" else ():
            program, *arguments = shlex.split(line, comments=True) or [""]
            if program == "nnrmt" and not ELSEWHERE.search(shlex.join([program, *arguments])):
                on_a_folder = arguments[:1] in (["summarize"], ["repeat"])
                outcome = command("", *arguments, *SHRINK * (not on_a_folder), folder=None)
                assert outcome.status == 0, f"{line}\n{outcome.err}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_on_a_page_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)[^)]*\)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
