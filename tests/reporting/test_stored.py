"""tests/fixtures holds real output of each format version. It must load for ever: never edit it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import nnrmt

SWEEP = Path(__file__).parents[1] / "fixtures" / "format_1"
JOB = next(SWEEP.glob("seed=0-*"))


def test_a_stored_sweep_and_its_runs_load_whole():
    stored = pd.read_csv(SWEEP / "results.csv")
    pd.testing.assert_frame_equal(nnrmt.load_results(SWEEP), stored, check_exact=True)
    run = nnrmt.load_results(JOB)
    assert np.array_equal(run.measured, stored[stored.seed == 0].measured)
    top = np.load(JOB / "arrays.npz")["spectrum/ck/eigenvalues/16"][0, -1]
    assert top == run.query("quantity == 'right_edge' and kernel == 'ck'").measured.item()


def test_a_stored_sweep_resumes_and_is_summarised(command, here):
    shutil.copytree(SWEEP, here / "out")
    outcome = command("-m n=8 dim=6 n_test=5 width=16 widths=[4,16] ridges=[0.1] trials=1 seed=0,1")
    assert outcome.out.count("kept") == 2
    assert (here / "out/results.csv").read_bytes() == (SWEEP / "results.csv").read_bytes()


def test_a_stored_run_repeats_with_the_same_theory_and_networks(command, here):
    shutil.copytree(JOB, here / "job")
    record = json.loads((JOB / "run.json").read_bytes())
    del record["backend"]  # which not every machine has
    (here / "job/run.json").write_text(json.dumps(record))
    assert command("repeat job again", folder=None).status == 0
    again, stored = nnrmt.load_results("again"), nnrmt.load_results(JOB)
    pd.testing.assert_frame_equal(again, stored, rtol=1e-3, atol=1e-9)


def test_a_later_format_is_refused(here):
    (here / "run.json").write_text('{"format_version": 99}')
    with pytest.raises(nnrmt.InputError, match="upgrade"):
        nnrmt.load_results(here)
