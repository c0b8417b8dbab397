"""What we lean on in Hydra, and real processes: the launchers, and runs that are killed."""

import errno
import inspect
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins

import nnrmt
from nnrmt.cli.hydra_adapter import _Composer
from nnrmt.running.api import request_of
from nnrmt.running.config import EXPERIMENTS

SWEEP = "-m study=spectrum n=20 dim=8 width=50 trials=1 figures=false activation=custom"
TINY = "study=kernels kernels=[ck] theory=cheap n=5 dim=4 width=6 trials=1"
SCRIPT = str(Path(sys.executable).with_name("nnrmt"))


def run(line):
    return subprocess.run([SCRIPT, *line.split()], capture_output=True, text=True, timeout=280)


@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
def test_a_launcher_gives_the_serial_numbers_with_a_plug_in(command, here, launcher, monkeypatch):
    if launcher == "joblib":  # which shares the cores out by itself
        monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    shutil.copy(EXPERIMENTS / "my_activation.py", here)
    line = f"{SWEEP} activation._target_=my_activation.soft_threshold seed=0,1"
    parallel = run(f"{line} hydra/launcher={launcher} hydra.sweep.dir=parallel")
    assert parallel.returncode == 0, parallel.stderr
    tables = nnrmt.load_results("parallel"), command(line).table
    ordered = (table.sort_values("seed", kind="stable", ignore_index=True) for table in tables)
    pd.testing.assert_frame_equal(*ordered, rtol=1e-5)
    if launcher == "joblib":
        records = [pd.read_json(path, typ="series") for path in here.glob("parallel/*/run.json")]
        assert [record.threads for record in records] == [1, 1]


@pytest.mark.parametrize(("name", "status"), [("SIGKILL", -signal.SIGKILL), ("SIGINT", 130)])
def test_a_sweep_that_is_stopped_while_it_writes_resumes(command, here, name, status):
    (here / "mine.py").write_text(
        "import os, signal, torch\n"
        "from torch import tanh\n"
        "if os.path.exists('armed'):\n"
        "    signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "    def replace(draft, path, real=os.replace):\n"
        "        real(draft, path)\n"
        "        if 'seed=1' in str(path) and str(path).endswith('results.csv'):\n"
        f"            signal.raise_signal(signal.{name})\n"
        "    os.replace = replace\n"
    )
    line = f"{SWEEP} activation._target_=mine.tanh seed=0,1,2"
    (here / "armed").touch()
    stopped = run(f"{line} hydra.sweep.dir=out")
    assert stopped.returncode == status and "Traceback" not in stopped.stderr
    assert not (here / "out/results.csv").exists()
    with pytest.warns(UserWarning, match="not complete"):
        assert set(nnrmt.load_results("out").seed) == {0}
    (here / "armed").unlink()
    resumed = command(line)
    assert resumed.out.count("kept") == 1 and list(resumed.table.seed.unique()) == [0, 1, 2]


@pytest.mark.parametrize("writes", range(6))
def test_a_disk_that_fills_at_any_write_leaves_no_result(command, monkeypatch, writes):
    room = iter(range(writes))

    def fsync(descriptor):
        if next(room, None) is None:
            os.ftruncate(descriptor, 10)
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    outcome = command("study=spectrum n=6 dim=6 width=9 trials=1")
    assert outcome.status == 1 and outcome.err == "nnrmt: [Errno 28] No space left on device\n"
    with pytest.warns(UserWarning, match="not complete"):
        assert nnrmt.load_results(outcome.folder).empty
    assert all(path.stat().st_size > 10 for path in outcome.folder.glob("*.*") if path.suffix)


def test_submitit_is_waited_for_after_one_job_has_died(command, monkeypatch):
    class Dead:
        def wait(self):
            waited.append(self)

        def results(self):
            raise RuntimeError("it was killed")

    waited = []
    monkeypatch.setattr("submitit.Executor.map_array", lambda _, f, jobs, *__: [Dead(), Dead()])
    outcome = command(f"-m {TINY} seed=0,1 hydra/launcher=submitit_local")
    assert (outcome.status, len(set(waited))) == (1, 2) and "it was killed" in outcome.err


@pytest.mark.parametrize("name", ["load_sweep_config", "get_group_options"])
def test_our_loader_answers_the_calls_that_hydra_makes(name):
    ours, theirs = (inspect.signature(getattr(kind, name)) for kind in (_Composer, ConfigLoader))
    assert list(ours.parameters) == list(theirs.parameters)
    first = list(inspect.signature(ConfigLoaderImpl.load_configuration).parameters)[1:4]
    assert first == ["config_name", "overrides", "run_mode"]


def test_hydra_shows_the_config_and_completes_keys(command, here, monkeypatch):
    shown = command("activation=cos --cfg job n=7", folder=None).out
    assert yaml.safe_load(shown) == request_of({"activation": "cos", "n": 7}).config
    assert (
        "n_jobs: -1" in command("-c hydra -p hydra.launcher hydra/launcher=joblib", folder=None).out
    )
    monkeypatch.setenv("COMP_LINE", "nnrmt activation=so")
    assert command("-sc query=bash", folder=None).out == "activation=softplus\n"
    assert not list(here.iterdir())


def test_hydra_lists_its_plug_ins(here):
    assert "JoblibLauncher" in run("--info plugins").stdout


@pytest.mark.parametrize("mode", ["", "-m"])
def test_a_job_has_hydras_settings_callbacks_and_account(command, here, monkeypatch, mode):
    monkeypatch.syspath_prepend(here)
    (here / "mine.py").write_text(
        "import os, torch\n"
        "from hydra.core.hydra_config import HydraConfig\n"
        "from hydra.experimental.callback import Callback\n"
        "seen = []\n"
        "class Watch(Callback):\n"
        "    def on_job_end(self, config, job_return):\n"
        "        seen.append((job_return.cfg.n, job_return))\n"
        "def f(z):\n"
        "    assert (os.environ['MINE'], HydraConfig.get().job.name) == ('1', 'nnrmt')\n"
        "    return z.tanh()\n"
    )
    settings = (
        "+hydra.callbacks.w._target_=mine.Watch +hydra.job.env_set.MINE='1' hydra.job.chdir=true"
    )
    assert len(command(f"{mode} {TINY} activation=mine.f {settings}").table) > 0
    ((n, outcome),) = sys.modules["mine"].seen
    assert (n, outcome.cfg, outcome.hydra_cfg) == (5, None, None)
    (account,) = here.rglob(".hydra")
    assert "activation=mine.f" in yaml.safe_load((account / "overrides.yaml").read_text())
    assert "chdir: true" in (account / "hydra.yaml").read_text()


def test_a_preset_may_ask_for_a_sweep_and_set_hydras_keys(command, here):
    (here / "mine/experiment").mkdir(parents=True)
    (here / "mine/experiment/e.yaml").write_text(
        "# @package _global_\n"
        "hydra:\n"
        "  mode: MULTIRUN\n"
        "  sweep: {dir: 'at_${now:%f}', subdir: '${hydra.job.override_dirname}'}\n"
        "  sweeper: {params: {seed: 'range(2)', activation: 'glob(*lu,exclude=[l*,e*,s*])'}}\n"
    )
    assert command(f"-cd mine experiment=e {TINY} figures=false", folder=None).status == 0
    (sweep,) = here.glob("at_*")
    assert nnrmt.load_results(sweep).groupby(["activation", "seed"]).ngroups == 4
    assert len(list(sweep.glob("activation=gelu,*,seed=1,*/run.json"))) == 1


def test_a_key_may_be_the_jobs_number(command, here):
    assert command(f"-m {TINY} width=6,7 seed=${{hydra:job.num}}").status == 0
    configs = (json.loads(path.read_bytes())["config"] for path in here.glob("out/*/run.json"))
    assert {(config["width"], config["seed"]) for config in configs} == {(6, 0), (7, 1)}


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("-m hydra/launcher=basik", "did you mean basic"),
        ("hydra.run.dri=x", "hydra.run.dri"),
        ("-m hydra.job.name=a,b", "hydra.job.name"),
        ("-m seed=interval(0,1)", "range"),
        ("n=${nope}", "nope"),
        ("--config-name other", "--help"),
        ("--config-dir nowhere", "nowhere is not there"),
        ("hydra.run.dir=taken", "taken cannot be a folder"),
    ],
)
def test_hydras_errors_are_refusals_of_one_line(command, here, line, words):
    (here / "taken").touch()
    outcome = command(line, folder=None)
    assert (outcome.status, outcome.err.count("\n")) == (2, 1) and words in outcome.err


def test_a_missing_launcher_is_named_as_an_extra(command, monkeypatch):
    Plugins.instance()  # which has stored the installed launchers by now
    monkeypatch.delitem(ConfigStore.instance().repo["hydra"]["launcher"], "submitit_slurm.yaml")
    assert "pip install hydra-submitit-launcher" in command("-m hydra/launcher=slurm").err
