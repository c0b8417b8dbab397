"""The docstrings that the API reference is made of."""

import doctest
import importlib
import re
from pathlib import Path

import pytest
import torch

import nnrmt

ROOT = Path(__file__).parents[1]
WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(ROOT.glob("nnrmt/**/*.py"))
    if ">>> " in path.read_text("utf-8")
]


def test_every_public_name_has_an_example():
    """Only under this heading does the site show it as code."""
    docs = {name: getattr(nnrmt, name).__doc__ for name in nnrmt.__all__}
    assert [name for name, doc in docs.items() if ">>> " not in doc.partition("Examples:")[2]] == []


def test_the_reference_has_every_public_name_once():
    pages = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/api/*.md"))
    assert sorted(re.findall(r"^::: nnrmt\.(\w+)$", pages, re.MULTILINE)) == nnrmt.__all__


@pytest.mark.parametrize("module", WITH_EXAMPLES)
def test_the_examples_give_what_they_show(module, here):
    torch.manual_seed(0)
    outcome = doctest.testmod(importlib.import_module(module), optionflags=doctest.ELLIPSIS)
    assert outcome.attempted and not outcome.failed
