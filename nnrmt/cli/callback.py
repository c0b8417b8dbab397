"""The callback that conf/config.yaml names."""

from typing import Any, ClassVar

from hydra.core.utils import JobReturn
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, read_write


class HoldBack(Callback):
    """Hydra would write a run's config at once, over that of an earlier run which may yet stay."""

    subdir: ClassVar[str | None] = None  # where it would have gone

    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        with read_write(config.hydra):
            HoldBack.subdir, config.hydra.output_subdir = config.hydra.output_subdir, None

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **kwargs: Any) -> None:
        job_return.hydra_cfg = job_return.cfg = None  # or a sweep keeps every job's until the end
