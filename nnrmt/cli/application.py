"""The Hydra application: a run, or a sweep of them."""

import argparse
import contextlib
import os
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
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from nnrmt.cli.overrides import explain, for_hydra
from nnrmt.config import CONF, GROUPS, options
from nnrmt.errors import AccuracyError, InputError
from nnrmt.reporting.results import Launch
from nnrmt.sweeps.launch import RecordLaunch, parse, register_resolvers, task_config


def launch(arguments: list[str]) -> int:
    for name, path in options("experiment").items():
        ConfigStore.instance().store(name, OmegaConf.load(path), "experiment", "_global_")
    own_folder, RecordLaunch.folder = Path("outputs", register_resolvers()), None
    try:
        with _hydra_environment(for_hydra(arguments)):
            hydra.main(str(CONF), "config", version_base="1.3")(task)()
    except (InputError, HydraException, OmegaConfBaseException) as error:
        shutil.rmtree(own_folder, ignore_errors=True)  # a refusal leaves nothing behind
        if RecordLaunch.folder and RecordLaunch.folder.exists():
            _summarise(RecordLaunch.folder)
        raise error if isinstance(error, InputError) else explain(error, arguments) from None
    except KeyboardInterrupt:
        if RecordLaunch.folder:
            print(
                f"\nTo resume, add hydra.sweep.dir={_shown(RecordLaunch.folder)}", file=sys.stderr
            )
        raise
    except Exception as error:
        if RecordLaunch.folder is None:
            raise
        # A worker died, or the scheduler failed. The other jobs' results stand.
        print(f"nnrmt: the launcher stopped: {error}", file=sys.stderr)
        _summarise(RecordLaunch.folder)
        return 1
    return 0 if RecordLaunch.folder is None else _summarise(RecordLaunch.folder)


def task(config: DictConfig) -> None:
    """What Hydra runs for each job, perhaps in another process."""
    from nnrmt.config.job import Job

    settings = HydraConfig.get()
    folder, cwd = Path(settings.runtime.output_dir), Path(settings.runtime.cwd)
    choices = {group: settings.runtime.choices.get(group) for group in (*GROUPS, "experiment")}
    overridden = tuple(override.key_or_group for override in parse(list(settings.overrides.task)))
    arguments = (
        task_config(config),
        folder,
        cwd,
        {g: c for g, c in choices.items() if c},
        overridden,
    )
    if settings.mode != RunMode.MULTIRUN:
        print(Job(*arguments).run(), closing_lines(folder), sep="\n\n")
        return

    sweep = Launch.read(cwd / settings.sweep.dir)
    job, start = Job(*arguments, sweep, settings.job.num), time.perf_counter()
    sweep.write(folder)
    outcome = "kept"
    if not job.is_done:
        try:
            job.run()
            outcome = f"done in {time.perf_counter() - start:.1f} s"
        except Exception as error:  # run.json has the cause, and the other jobs go on
            if not isinstance(error, InputError | AccuracyError | OSError):
                traceback.print_exc()
            outcome = "failed"
    number = settings.job.num + 1
    print(f"[{number}/{max(sweep.jobs, number)}] {folder.name}: {outcome}", flush=True)


def closing_lines(folder: Path) -> str:
    return f"Results are in {_shown(folder)}\nTo see them: tensorboard --logdir {_shown(folder)}"


def _summarise(folder: Path) -> int:
    from nnrmt.sweeps.summary import summarise

    text, is_whole = summarise(folder)
    print(f"\n{text}\n\n{closing_lines(folder)}")
    return 0 if is_whole else 1


def _shown(folder: Path) -> Path:
    return folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder


@contextlib.contextmanager
def _hydra_environment(arguments: list[str]) -> Iterator[None]:
    """Hydra reads sys.argv, and prints its errors itself unless it is told to raise them."""
    with (
        patch.object(sys, "argv", ["nnrmt", *arguments]),
        patch.dict(os.environ, HYDRA_FULL_ERROR="1"),
        # Python 3.14 refuses the lazy help text of one of Hydra's own flags.
        patch.object(argparse.ArgumentParser, "_check_help", lambda *_: None, create=True),
    ):
        yield
