"""Python's keys against Hydra's, and both against the fingerprints of the first stored format."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from nnrmt import InputError
from nnrmt.cli.choices import store_presets
from nnrmt.running import options as files
from nnrmt.running.keys import request_of
from nnrmt.running.options import CONF, GROUPS, options

RELEASED = json.loads((Path(__file__).parents[1] / "fixtures/fingerprints.json").read_bytes())


def config_of(**keys):
    return request_of(keys).config


@pytest.mark.parametrize("group", [*GROUPS, "experiment"])
def test_python_composes_each_option_as_hydra_does(group):
    store_presets()
    for name in options(group):
        keys = {"study": "training", "model": "cnn", "trials": 7} | {group: name}
        with initialize_config_dir(str(CONF), version_base="1.3"):
            composed = compose("config", [f"{key}={value}" for key, value in keys.items()])
        assert config_of(**keys) == OmegaConf.to_container(composed)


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
