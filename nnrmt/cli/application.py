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

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from nnrmt.cli.callback import HoldBack
from nnrmt.cli.choices import store_presets
from nnrmt.cli.job import Job, is_interruption
from nnrmt.cli.overrides import explain, for_hydra
from nnrmt.errors import AccuracyError, InputError
from nnrmt.reporting.atomic import locked
from nnrmt.reporting.results import Launch
from nnrmt.running.options import CONF
from nnrmt.sweeps.launch import register_resolvers, request_of
from nnrmt.sweeps.sweeper import Sweeper
from nnrmt.sweeps.workers import worker_number


class _Escape(BaseException):
    """Carries a single run's error past Hydra, which would print a line of its own about it."""


def launch(arguments: list[str]) -> int:
    store_presets()
    own_folder, Sweeper.folder = Path("outputs", register_resolvers()), None
    try:
        with _hydra_environment(for_hydra(arguments)):
            hydra.main(str(CONF), "config", version_base="1.3")(task)()
    except (InputError, HydraException, OmegaConfBaseException) as error:
        shutil.rmtree(own_folder, ignore_errors=True)  # a refusal leaves nothing behind
        if Sweeper.folder:
            _summarise(Sweeper.folder, arguments)
        raise error if isinstance(error, InputError) else explain(error, arguments) from None
    except KeyboardInterrupt:
        if Sweeper.folder:
            print(f"\nTo resume: hydra.sweep.dir={_shown(Sweeper.folder)}", file=sys.stderr)
        raise
    except Exception as error:
        if Sweeper.folder is None or isinstance(error, OSError):
            raise
        # A worker died, or the scheduler failed. The other jobs' results stand.
        print(f"nnrmt: the launcher stopped: {error}", file=sys.stderr)
        _summarise(Sweeper.folder, arguments)
        return 1
    return 0 if Sweeper.folder is None else _summarise(Sweeper.folder, arguments)


def task(config: DictConfig, launch: Launch | None = None) -> None:
    """What Hydra runs for each job, perhaps in another process."""
    settings = HydraConfig.get()
    folder = Path(settings.runtime.output_dir)
    if launch is not None:
        job = Job(request_of(config, settings, launch.swept), folder, launch)
        outcome = _run_in_sweep(job, Path(settings.runtime.cwd, settings.sweep.dir))
        print(f"[{settings.job.num + 1}/{launch.jobs}] {folder.name}: {outcome}", flush=True)
        return
    try:
        job = Job(request_of(config, settings, ()), folder, companions=_hydra_files(config))
        print(job.run(), closing_lines(folder), sep="\n\n")
    except Exception as error:
        raise _Escape(error) from None


def closing_lines(folder: Path) -> str:
    return (
        f"Results are in {_shown(folder)}\n"
        f"To see them: tensorboard --logdir {_shown(folder)}\n"
        # TensorBoard's default smoothing would bend curves that have a point for each width.
        "   and open: http://localhost:6006/?smoothing=0#custom_scalars&_smoothingWeight=0"
    )


def _hydra_files(config: DictConfig) -> dict[str, str]:
    """Those that `HoldBack` kept Hydra from writing."""
    if HoldBack.subdir is None:
        return {}
    overrides = HydraConfig.get().overrides.task
    parts = {"config": config, "hydra": HydraConfig.instance().cfg, "overrides": overrides}
    return {f"{HoldBack.subdir}/{name}.yaml": OmegaConf.to_yaml(parts[name]) for name in parts}


def _run_in_sweep(job: Job, sweep: Path) -> str:
    """Returns how it went. A failure goes to run.json and no further, so that the others go on."""
    with locked(job.folder):
        job.launch.write(job.folder)
        if job.request.is_done_in(job.folder):  # as by another command, while this one was queued
            return "kept"
        start = time.perf_counter()
        try:
            job.run(worker_number(sweep))
        except (Exception, SystemExit) as error:
            if is_interruption(error):
                raise
            if not isinstance(error, InputError | AccuracyError | OSError | MemoryError):
                traceback.print_exc()
            return "failed"
    return f"done in {time.perf_counter() - start:.1f} s"


def _summarise(folder: Path, arguments: list[str]) -> int:
    from nnrmt.sweeps.summary import summarise

    text, sweep = summarise(folder, draw="figures=false" not in map(str.lower, arguments))
    if sweep.running:
        text += f"\nOnce those that are running have ended: nnrmt summarize {_shown(folder)}"
    elif sweep.unfinished or sweep.not_begun:
        text += f"\nTo run only the others, repeat with hydra.sweep.dir={_shown(folder)}"
    print(f"\n{text}\n\n{closing_lines(folder)}")
    return 0 if sweep.is_whole else 1


def _shown(folder: Path) -> str:
    is_below = folder.is_relative_to(Path.cwd())
    return shlex.quote(str(folder.relative_to(Path.cwd()) if is_below else folder))


@contextlib.contextmanager
def _hydra_environment(arguments: list[str]) -> Iterator[None]:
    """Hydra reads sys.argv, and prints its errors itself unless it is told to raise them.

    It takes a sweeper only from its own namespace of plug-ins.
    """
    with (
        patch.object(sys, "argv", ["nnrmt", *arguments]),
        patch.dict(os.environ, HYDRA_FULL_ERROR="1"),
        patch.object(Plugins, "instantiate_sweeper", Sweeper),
        # Each composition would copy the whole store, which hands out only copies anyway.
        patch.object(ConfigStore, "__deepcopy__", lambda store, _: store, create=True),
        # Python 3.14 refuses the lazy help text of one of Hydra's own flags.
        patch.object(argparse.ArgumentParser, "_check_help", lambda *_: None, create=True),
    ):
        try:
            yield
        except _Escape as escape:
            raise escape.args[0] from escape.args[0].__cause__
