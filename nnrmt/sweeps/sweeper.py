"""The sweeper, which queues each job of a grid once, and none that has finished."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, ClassVar
from unittest.mock import patch

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from nnrmt.errors import InputError
from nnrmt.reporting.atomic import is_locked, locked, write_atomically
from nnrmt.reporting.record import RECORD, read_record
from nnrmt.reporting.results import Launch
from nnrmt.reporting.table import RESULTS
from nnrmt.running.request import Request
from nnrmt.sweeps.launch import SWEEP_CONFIG, name_jobs_by, request_of

Overrides = list[str]


@dataclass(frozen=True)
class Sweeper:
    """It stands in for Hydra's own, and hands each job the `Launch` as a second argument."""

    hydra_context: HydraContext
    task_function: Callable[..., None]
    config: DictConfig

    folder: ClassVar[Path | None] = None  # that of the sweep which this process last began

    def sweep(self, arguments: Overrides) -> None:
        grid, swept = self._grid(arguments)
        folder = Path(self.config.hydra.sweep.dir).absolute()
        jobs = self._jobs(grid, swept)
        launch = Launch(datetime.now(UTC).isoformat(), swept, len(jobs))
        name_jobs_by(swept)
        task = partial(self.task_function, launch=launch)
        launcher = Plugins.instance().instantiate_launcher(self.hydra_context, task, self.config)

        Sweeper.folder = folder
        with locked(folder):
            (folder / RESULTS).unlink(missing_ok=True)  # it is no longer the whole sweep's
            launch.write(folder)
            write_atomically(folder / SWEEP_CONFIG, OmegaConf.to_yaml(self.config))
        queue = _unfinished(jobs, folder, launch)
        size = self.config.hydra.sweeper.max_batch_size or len(jobs)
        with _waiting_for_all(self.config.hydra.launcher._target_):
            for start in range(0, len(queue), size):
                batch = queue[start : start + size]
                for outcome in launcher.launch(batch, len(jobs) - len(queue) + start):
                    _ = outcome.return_value  # which raises what the job did not catch

    def _grid(self, arguments: Overrides) -> tuple[list[Overrides], tuple[str, ...]]:
        """Every combination of the values, and the keys that have several."""
        settings = self.config.hydra.sweeper
        if not settings._target_.endswith(".BasicSweeper"):
            raise InputError("a job gives a sweeper nothing to optimise: drop hydra/sweeper.")
        preset = [f"{key}={values}" for key, values in (settings.params or {}).items()]
        parser = OverridesParser.create(self.hydra_context.config_loader)
        overrides = parser.parse_overrides([*preset, *arguments])
        last = {override.key_or_group: override for override in overrides}
        swept = sorted(key for key, override in last.items() if override.is_sweep_override())
        return BasicSweeper.split_arguments(overrides, None)[0], tuple(swept)

    def _jobs(
        self, grid: list[Overrides], swept: tuple[str, ...]
    ) -> list[tuple[Overrides, Request | None]]:
        """The distinct jobs. One whose config asks Hydra for its number has no request yet."""
        jobs: dict[object, tuple[Overrides, Request | None]] = {}
        for index, overrides in enumerate(grid):
            config = self.hydra_context.config_loader.load_sweep_config(self.config, overrides)
            plain: Any = OmegaConf.to_container(config)
            if "${hydra" in str([plain.pop("hydra")["sweep"]["subdir"], plain]):
                jobs[index] = overrides, None
            else:
                request = request_of(config, config.hydra, swept)
                jobs.setdefault(request.fingerprint, (overrides, request))
        return list(jobs.values())


def _unfinished(
    jobs: list[tuple[Overrides, Request | None]], folder: Path, launch: Launch
) -> list[Overrides]:
    """Claims for this launch the folders that its jobs already have, and tells of those kept."""
    paths = (file.parent for file in folder.glob(f"*/{RECORD}"))
    earlier = {read_record(path).get("fingerprint"): path for path in paths}
    queue: list[Overrides] = []
    for index, (overrides, request) in enumerate(jobs):
        # One that an earlier command left running is queued, and waits for the outcome.
        if request and (path := earlier.get(request.fingerprint)) and not is_locked(path):
            launch.write(path)
            if request.is_done_in(path):
                print(f"[{index + 1 - len(queue)}/{launch.jobs}] {path.name}: kept", flush=True)
                continue
        queue.append(overrides)
    return queue


@contextlib.contextmanager
def _waiting_for_all(launcher: str) -> Iterator[None]:
    """The submitit launcher would give up at the first dead job, while the others still run."""
    if "submitit" not in launcher:
        yield
        return
    from submitit import Executor

    def map_array(*arguments: Any, submit: Any = Executor.map_array) -> list[Any]:
        jobs = submit(*arguments)
        for job in jobs:
            job.wait()
        return jobs

    with patch.object(Executor, "map_array", map_array):
        yield
