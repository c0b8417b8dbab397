"""The Hydra application: a run, or a sweep of them."""

import argparse
import contextlib
import os
import shlex
import shutil
import sys
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch
from urllib.parse import unquote

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from nnrmt.cli.choices import store_presets
from nnrmt.cli.job import Job
from nnrmt.cli.overrides import explain, for_hydra
from nnrmt.errors import AccuracyError, InputError
from nnrmt.reporting.results import Launch
from nnrmt.running.options import CONF, GROUPS
from nnrmt.running.request import Request
from nnrmt.sweeps.launch import RecordLaunch, parse, register_resolvers, task_config


class _Escape(BaseException):
    """Carries a single run's error past Hydra, which would print a line of its own about it."""


def launch(arguments: list[str]) -> int:
    store_presets()
    own_folder, RecordLaunch.folder = Path("outputs", register_resolvers()), None
    try:
        with _hydra_environment(for_hydra(arguments)):
            hydra.main(str(CONF), "config", version_base="1.3")(task)()
    except (InputError, HydraException, OmegaConfBaseException) as error:
        shutil.rmtree(own_folder, ignore_errors=True)  # a refusal leaves nothing behind
        if RecordLaunch.folder and RecordLaunch.folder.exists():
            _summarise(RecordLaunch.folder, arguments)
        raise error if isinstance(error, InputError) else explain(error, arguments) from None
    except KeyboardInterrupt:
        if RecordLaunch.folder:
            print(f"\nTo resume: hydra.sweep.dir={_shown(RecordLaunch.folder)}", file=sys.stderr)
        raise
    except Exception as error:
        if RecordLaunch.folder is None or isinstance(error, OSError):
            raise
        # A worker died, or the scheduler failed. The other jobs' results stand.
        print(f"nnrmt: the launcher stopped: {error}", file=sys.stderr)
        _summarise(RecordLaunch.folder, arguments)
        return 1
    return 0 if RecordLaunch.folder is None else _summarise(RecordLaunch.folder, arguments)


def task(config: DictConfig) -> None:
    """What Hydra runs for each job, perhaps in another process."""
    if HydraConfig.get().mode == RunMode.MULTIRUN:
        _run_in_sweep(_job(config))
        return
    try:
        job = _job(config)
        print(job.run(), closing_lines(job.folder), sep="\n\n")
    except Exception as error:
        raise _Escape(error) from None


def closing_lines(folder: Path) -> str:
    return (
        f"Results are in {_shown(folder)}\n"
        f"To see them: tensorboard --logdir {_shown(folder)}\n"
        # TensorBoard's default smoothing would bend curves that have a point for each width.
        "   and open: http://localhost:6006/?smoothing=0#custom_scalars&_smoothingWeight=0"
    )


def _job(config: DictConfig) -> Job:
    settings = HydraConfig.get()
    cwd, chosen = Path(settings.runtime.cwd), settings.runtime.choices
    is_swept = settings.mode == RunMode.MULTIRUN
    launch = Launch.read(cwd / settings.sweep.dir) if is_swept else Launch()
    request = Request(
        task_config(config, chosen, launch.swept),
        cwd,
        {group: unquote(chosen[group]) for group in (*GROUPS, "experiment") if chosen.get(group)},
        tuple(override.key_or_group for override in parse(list(settings.overrides.task))),
    )
    folder = Path(settings.runtime.output_dir)
    return Job(request, folder, launch, settings.job.num if is_swept else 0)


def _run_in_sweep(job: Job) -> None:
    """A failure goes to run.json and no further, so that the other jobs go on."""
    job.launch.write(job.folder)
    start, outcome = time.perf_counter(), "kept"
    if not job.is_done:
        try:
            job.run()
            outcome = f"done in {time.perf_counter() - start:.1f} s"
        except (Exception, SystemExit) as error:
            if not isinstance(error, InputError | AccuracyError | OSError):
                traceback.print_exc()
            outcome = "failed"
    number = job.number + 1
    print(f"[{number}/{max(job.launch.jobs, number)}] {job.folder.name}: {outcome}", flush=True)


def _summarise(folder: Path, arguments: list[str]) -> int:
    from nnrmt.sweeps.summary import summarise

    text, is_whole = summarise(folder, draw="figures=false" not in map(str.lower, arguments))
    if not is_whole:
        text += f"\nTo run only the others, repeat with hydra.sweep.dir={_shown(folder)}"
    print(f"\n{text}\n\n{closing_lines(folder)}")
    return 0 if is_whole else 1


def _shown(folder: Path) -> str:
    is_below = folder.is_relative_to(Path.cwd())
    return shlex.quote(str(folder.relative_to(Path.cwd()) if is_below else folder))


@contextlib.contextmanager
def _hydra_environment(arguments: list[str]) -> Iterator[None]:
    """Hydra reads sys.argv, and prints its errors itself unless it is told to raise them."""
    with (
        patch.object(sys, "argv", ["nnrmt", *arguments]),
        patch.dict(os.environ, HYDRA_FULL_ERROR="1"),
        # Python 3.14 refuses the lazy help text of one of Hydra's own flags.
        patch.object(argparse.ArgumentParser, "_check_help", lambda *_: None, create=True),
    ):
        try:
            yield
        except _Escape as escape:
            raise escape.args[0] from escape.args[0].__cause__
