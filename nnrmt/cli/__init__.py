"""The `nnrmt` command. Heavy modules load only once they are needed, so that --help is quick.

commands       a run, a sweep, `summarize` and `repeat`
hydra_adapter  all that leans on Hydra
"""

import io
import sys
import textwrap
from collections.abc import Sequence

import nnrmt
from nnrmt.errors import AccuracyError, InputError
from nnrmt.running.config import GROUPS, descriptions, options

_TEMPLATE = """\
nnrmt measures a network's CK and NTK, each beside what random-matrix theory predicts.

Usage
  nnrmt [key=value ...]            one run; by default spectrum, concentration and ridge
  nnrmt -m key=a,b ...             a sweep; give hydra.sweep.dir=FOLDER again to resume it
  nnrmt summarize FOLDER           rebuild a sweep's table and figures from the disk
  nnrmt repeat FOLDER [NEW]        repeat a run from its own folder
  nnrmt --cfg job [key=value ...]  print the config, with every key
  nnrmt --version                  print the version

Studies (study=)
{studies}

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


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. Its status is 2 for bad input, 130 after Ctrl-C, and 1 for other failures."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # Windows' cp1252 has no ε
    if {"-h", "--help"} & set(arguments):
        print(_usage())
        return 0
    if "--version" in arguments:
        print(f"nnrmt {nnrmt.__version__}")
        return 0
    try:
        from nnrmt.cli.commands import dispatch

        return dispatch(arguments)
    except (InputError, AccuracyError, OSError, MemoryError) as error:
        print(f"nnrmt: {str(error) or 'out of memory: choose a smaller size.'}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("nnrmt: interrupted.", file=sys.stderr)
        return 130


def _usage() -> str:
    groups = {f"{group}=": ", ".join(options(group)) for group in GROUPS if group != "study"}
    return _TEMPLATE.format(
        studies=_listing(descriptions("study")),
        presets=_listing(descriptions("experiment")),
        groups=_listing(groups),
    )


def _listing(entries: dict[str, str]) -> str:
    return "\n".join(
        textwrap.fill(text, 100, initial_indent=f"  {name:18}", subsequent_indent=" " * 20)
        for name, text in entries.items()
    )
