import pytest
import torch

import nnrmt
from nnrmt.errors import InputError
from nnrmt.running.cases import device_of
from nnrmt.running.config import CHOICES, GROUPS, base, keys_of, options

CASES = {
    "n=0": "n=0 at least 1",
    "width=-5": "width=-5 at least 1",
    "dim=1.5": "dim=1.5 whole",
    "ridges=[0.1,-1]": "ridges=-1 at least 0",
    "widths=[]": "widths=[] one value",
    "activation=nope": "activation=nope softplus",
    "study=nope": "study=nope quadratic_form",
    "experiment=nope": "experiment=nope wz_fig1",
    "kernels=[ck,nope]": "kernels=nope ntk",
    "typo=3": "typo=3 trials",
    "trails=3": "mean trials?",
    "model=mlp model.deepth=3": "mean model.depth?",
    "activation._target_=torch.tanh": "activation=custom",
    "-m activation=relu,tanh activation._target_=torch.tanh": "activation=custom",
    "-m activation=relu,cos activation.frequncy=2": "mean activation.frequency?",
    "+typo=3": "typo=3 trials",
    "data.typo=3": "data.typo=3 data.noise",
    "activation.alpha=1": "activation.alpha=1 activation.normalize",
    "study.centring=nope": "study.centring=nope hermite",
    "weights.variance=0": "weights.variance=0 above 0",
    "device=cuda:99": "device=cuda:99 device=cpu",
    "n=1e7": "n=10000000 GB smaller",
    "dim=1e9": "dim=1000000000 GB smaller",
    "width=1e30": "width=1e+30 limit 1e+10",
    "scale=1e20": "limit 1e+09",
    "trials=1e9": "trials limit 100000",
    "ridges=[1e200]": "ridges=1e+200 limit",
    "n=1,2": "n=1,2 -m",
    "widths=[1,2": "widths=[1,2 brackets",
    "~n": "n no value",
    "spectrum": "spectrum --help",
    "-m activation=relu,nope": "activation=nope softplus",
    "data=file": "data.path no value",
    "data=digits n=5000": "n=5000 1797",
    "data=digits dim=5": "dim=5 64",
    "data=digits study=outliers": "independent entries",
    "study=training study.loss=cross_entropy": "needs classes",
    "model=mlp study=spectrum": "model=mlp study=kernels",
    "model=mlp weights=uniform": "weights=uniform model=two_layer",
    "model=mlp model.checkpoint=nowhere.pt": "nowhere.pt path",
    "model=custom model._target_=torch.nn.Linear study=concentration": "width study=kernels",
    "activation=custom activation._target_=torch.ones_like": "constant",
    "activation=custom activation._target_=torch.sign": "jumps kernels=[ck]",
    "activation=custom activation._target_=nowhere.f": "nowhere.f current folder",
    "experiment=wz_fig2 n=100": "panel scale=",
    "experiment=wz_fig2 figure.name=../x": "figure.name=../x",
    "activation=[relu,tanh]": "activation=[relu,tanh] -m",
    "-m seed=0,1 hydra.run.dir=x": "hydra.run.dir hydra.sweep.dir",
    "data=digits data.classes=[3,11]": "data.classes 11 choose",
    "data=custom data._target_=sklearn.datasets.load_iris": "Bunch Dataset",
    "figure=true": "figure=true figures=true",
    "figure=x": "figure=x name",
    "figure.name=a figure.titles=2": "figure.titles=2 list",
    "figure.name=a figure.trends=[{x:n}]": "figure.trends quantity",
    "figure.name=a figure.trends=[{quantity:q,y_range:[1]}]": "y_range [low,high]",
    "panels=2": "panels=2 panels.n=[100,200]",
    "panels.n=2": "lists",
    "panels.activation=[relu,tanh]": "panels.activation -m",
    "study=training study.steps=1e8": "study.steps limit 1e+07",
    "repeat nowhere": "nowhere run.json",
    "summarize nowhere": "nowhere no run or sweep",
}


@pytest.mark.parametrize("line", CASES)
def test_bad_input_gets_one_line_with_the_remedy_and_leaves_no_folder(command, line):
    outcome = command(line, folder=None)
    assert (outcome.status, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert all(word in outcome.err for word in CASES[line].split())
    assert not list(outcome.folder.glob("*"))


@pytest.mark.parametrize("group", ["", *GROUPS])
def test_a_value_of_the_wrong_type_is_refused_at_every_key(group, here):
    (here / "x.csv").write_text("a,b\n1,0.5\n2.5,7\n0.5,1\n")
    tiny = {"study": "kernels", "n": 3, "dim": 2, "width": 3, "trials": 1, "theory": "cheap"}
    contexts = {} if group else {key: {} for key in [*base(), *CHOICES]}
    for name in sorted(options(group).keys() - {"custom", "digits", "default"}) if group else ():
        option = {group: "x.csv" if name == "file" else name}
        contexts |= {f"{group}.{key}": option for key in keys_of(group, name)}
    for key, option in contexts.items():
        for value in object(), [[len]]:
            with pytest.raises(InputError):
                nnrmt.run(**tiny | option | {key: value})


def test_the_workers_of_a_sweep_take_the_gpus_in_turn(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    assert [device_of("auto", job).index for job in range(5)] == [0, 1, 2, 0, 1]
    assert device_of("cuda:0", 2).index == 0 and device_of("cpu", 2).type == "cpu"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match="device=cuda needs a GPU"):
        device_of("cuda")
