"""Our composer against Hydra's, and against the fingerprints of the first stored format."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from nnrmt import InputError
from nnrmt.running import config as files
from nnrmt.running.api import request_of
from nnrmt.running.config import CONF, GROUPS, options

RELEASED = json.loads((Path(__file__).parents[1] / "fixtures/fingerprints.json").read_bytes())


def config_of(**keys):
    return request_of(keys).config


@pytest.fixture
def hydras(here):
    """Hydra's own composer, on conf/, the presets and any files in mine/."""
    (here / "mine").mkdir()
    (here / "presets/experiment").mkdir(parents=True)
    for path in options("experiment").values():
        text = f"# @package _global_\n{path.read_text('utf-8')}"
        (here / "presets/experiment" / path.name).write_text(text, "utf-8")
    search = f"hydra.searchpath=[file://{here}/presets,file://{here}/mine]"
    with initialize_config_dir(str(CONF), version_base="1.3"):
        yield lambda lines: OmegaConf.to_container(
            compose("config", [search, *lines]), resolve=True
        )


@pytest.mark.parametrize("group", [*GROUPS, "experiment"])
def test_each_option_is_composed_as_hydra_would(group, hydras):
    for name in options(group):
        keys = {"study": "training", "model": "cnn", "trials": 7} | {group: name}
        assert config_of(**keys) == hydras(f"{key}={value}" for key, value in keys.items())


MINE = {
    "experiment/child": "defaults: [wz_fig3, _self_, {override /model: deep}]\nn_test: ${dim}",
    "experiment/first": "defaults: [_self_, /sizes/tiny, {override /data: sphere}]\nn: 99",
    "experiment/group": "defaults: [{/sizes: tiny}]\ndim: 1e1\nfigure: {name: 2024-01-31}",
    "experiment/sub/deeper": "defaults: [/experiment/child, {override /model: cnn}]",
    "model/deep": "defaults: [mlp]\nmodel: {depth: 9}",
    "sizes/tiny": "n: 3\ndim: 4",
    "sizes/small": "n: 5",
}


@pytest.mark.parametrize(
    "line",
    [
        "experiment=child",
        "experiment=child model=mlp activation=cos widths.0=7 ~panels.n ~figure.trends",
        "experiment=first",
        "experiment=group sizes=small",
        "experiment=sub/deeper",
        "+sizes=tiny model=cnn activation=steep dim=${n}",
        "experiment=bp_fig1 figure={name:a} +figure={columns:2} ++data.noise=1e-3 n=5 n=6",
    ],
)
def test_a_users_files_and_overrides_are_composed_as_hydra_would(line, hydras, command, here):
    files = {name: f"# @package _global_\n{text}" for name, text in MINE.items()}
    for name, text in (files | {"activation/steep": "defaults: [cos]\nfrequency: 3"}).items():
        (here / "mine" / name).parent.mkdir(parents=True, exist_ok=True)
        (here / f"mine/{name}.yaml").write_text(text)
    ours = command(f"--cfg job --resolve --config-dir mine {line}", folder=None)
    assert ours.status == 0, ours.err
    assert OmegaConf.to_container(OmegaConf.create(ours.out)) == hydras(line.split())


@pytest.mark.parametrize(
    ("text", "remedy"),
    [
        ("n: [1", "no YAML"),
        ("- 1", "holds no keys"),
        ("defaults: relu", "give a list"),
        ("defaults: [{/data@other: sphere}]", "override /group"),
        ("defaults: [wz_fig0]", "did you mean wz_fig"),
    ],
)
def test_a_faulty_preset_is_refused_with_the_remedy(command, here, text, remedy):
    (here / "mine/experiment").mkdir(parents=True)
    (here / "mine/experiment/e.yaml").write_text(text)
    outcome = command("--config-dir mine experiment=e")
    assert outcome.status == 2 and remedy in outcome.err


def test_each_released_option_keeps_its_fingerprint():
    keys = {choice: dict([choice.split("=")]) for choice in RELEASED}
    assert {choice: request_of(keys[choice]).fingerprint for choice in RELEASED} == RELEASED


def test_a_new_key_counts_only_away_from_its_default(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "CONF", conf := shutil.copytree(CONF, tmp_path / "conf"))
    for name in ("config.yaml", "study/ridge.yaml"):
        (conf / name).write_text((conf / name).read_text() + "novel: 1\n")
    changes = [{}, {"novel": 2}, {"study.novel": 2}]
    same, *others = (request_of({"study": "ridge"} | keys).fingerprint for keys in changes)
    assert same == RELEASED["study=ridge"] and len({same, *others}) == 3


def test_a_groups_key_may_be_bare_dotted_or_in_a_dict():
    dotted = config_of(model="mlp", **{"model.depth": 5})
    assert dotted["model"]["depth"] == 5 != config_of(model="mlp")["model"]["depth"]
    assert config_of(model="mlp", depth=5) == config_of(model={"name": "mlp", "depth": 5}) == dotted


def test_arrays_ranges_and_paths_are_taken_as_yaml_would_have_them():
    given = config_of(widths=np.array([2, 4]), ridges=range(2), n=np.int64(3), data=Path("a.csv"))
    assert given == config_of(widths=[2, 4], ridges=[0, 1], n=3, data="file", path="a.csv")
    assert config_of(device=torch.device("cpu"))["device"] == "cpu"


@pytest.mark.parametrize(
    ("keys", "remedy"),
    [
        ({"trails": 2}, "did you mean trials"),
        ({"ridge": 0.1}, "did you mean ridges"),
        ({"model": "mlp", "deepth": 2}, "did you mean depth"),
        ({"modle.depth": 2, "model": "mlp"}, "did you mean model.depth"),
        ({"study": "rigde"}, "did you mean ridge"),
        ({"variance": 2}, "weights and data"),
        ({"weights": 3}, "give a name"),
    ],
)
def test_a_wrong_key_is_refused_with_the_right_one(keys, remedy):
    with pytest.raises(InputError, match=remedy):
        request_of(keys)
