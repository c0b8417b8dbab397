"""The text of `nnrmt --help`."""

import textwrap

from nnrmt.running.options import GROUPS, options

_TEMPLATE = """\
nnrmt measures a network's CK and NTK, each beside what random-matrix theory predicts.

Usage
  nnrmt [key=value ...]            one run; by default spectrum, concentration and ridge
  nnrmt -m key=a,b ...             a sweep; give hydra.sweep.dir=FOLDER again to resume it
  nnrmt summarize FOLDER           rebuild a sweep's table and figures from the disk
  nnrmt repeat FOLDER [NEW]        repeat a run from its own folder
  nnrmt --cfg job [key=value ...]  print the config, with every key

Studies (study=)
  spectrum          the centred kernel's eigenvalues under their law
  concentration     the distance to the expected kernel, and the smallest eigenvalue, by width
  ridge             training and test error by width, through the double-descent peak
  outliers          the eigenvalues that leave the bulk at linear width
  quadratic_form    the nonlinear Hanson-Wright inequality
  kernels           the raw spectra of any model
  training          gradient descent beside the initial NTK's prediction
  learning_curve    the test error by the number of training rows, for any model

Presets (experiment=); scale=0.1 shrinks any of them
{presets}

Other keys
{groups}
  sizes             n, dim, width, widths=[...], ridges=[...], n_test
  and               kernels=[ck,ntk], trials, seed, device, precision

Examples
  nnrmt study=spectrum activation=arctan n=1000 dim=1000 width=1e5
  nnrmt study=ridge data=file data.path=table.csv data.label_column=-1
  nnrmt -m activation=relu,tanh n=500,1000 seed=0,1,2"""


def usage() -> str:
    """A preset's first line is a comment that describes it."""
    presets = {
        name: path.read_text("utf-8").partition("\n")[0].removeprefix("# ")
        for name, path in options("experiment").items()
    }
    groups = {f"{group}=": ", ".join(options(group)) for group in GROUPS if group != "study"}
    return _TEMPLATE.format(presets=_listing(presets), groups=_listing(groups))


def _listing(entries: dict[str, str]) -> str:
    return "\n".join(
        textwrap.fill(text, 100, initial_indent=f"  {name:18}", subsequent_indent=" " * 20)
        for name, text in entries.items()
    )
