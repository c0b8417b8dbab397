"""All that the command line takes from Hydra: its grammar, its own settings and its launchers.

Hydra gets its configs from a `ConfigLoader`, and ours answers from `running.config`, so the keys
are composed as those of `nnrmt.run` are. Nothing of Hydra's is patched. What this file uses beyond
Hydra's documented interface has a test each, in tests/cli/test_hydra_adapter.py.
"""

import argparse
import contextlib
import itertools
import re
import subprocess
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from hydra import version
from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl, get_overrides_dirname
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus, run_job
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from nnrmt.errors import InputError
from nnrmt.numerics.checks import unknown_key, unknown_value
from nnrmt.running.config import (
    CHOICES,
    CONF,
    GROUPS,
    REMOVED,
    Config,
    assign,
    base,
    compose,
    keys_of,
    options,
    require_taken,
)
from nnrmt.running.request import Job, Request
from nnrmt.sweeps.resuming import job_name

Work = Callable[[Job, int], None]  # takes a job, and its number in the sweep

_SETTINGS = "nnrmt_settings"  # the name under which Hydra finds the `hydra` key of a config
_SLURMS_LARGEST_ARRAY = 1001  # by default
_EXTRAS = {
    "joblib": "joblib",
    "slurm": "submitit",
    "submitit_local": "submitit",
    "submitit_slurm": "submitit",
}


@contextlib.contextmanager
def _as_refusals() -> Iterator[None]:
    """Turn Hydra's errors, which are all about the command line, into a refusal of one line."""
    try:
        yield
    except OverrideParseException as error:
        raise InputError(
            f"{error.override} is no command or key=value: see nnrmt --help."
        ) from None
    except (HydraException, OmegaConfBaseException) as error:
        if isinstance(error, MissingConfigException) and error.missing_cfg_file:
            group, _, name = error.missing_cfg_file.rpartition("/")
            if group == "hydra/launcher" and name in _EXTRAS:
                remedy = f"pip install hydra-{_EXTRAS[name]}-launcher"
                raise InputError(f"{group}={name} is an extra: {remedy}.") from None
            if error.options:
                raise unknown_value(group, name, error.options) from None
        raise InputError(" ".join(f"{error} {error.__cause__ or ''}".split())[:400]) from None


class Grid(NamedTuple):
    """A sweep as its command line describes it.

    jobs: the overrides of each combination of the swept values.
    requests: what each job asks for, or None where that depends on the job's number.
    config: the text of multirun.yaml.
    """

    folder: Path
    swept: tuple[str, ...]
    jobs: list[list[str]]
    requests: list[Request | None]
    config: str
    draws: bool


class Application:
    """One command line. `stamp` names its folder under outputs/, unless the line names another."""

    @_as_refusals()
    def __init__(self, arguments: Sequence[str], stamp: str) -> None:
        version.setbase("1.3")
        OmegaConf.register_new_resolver("nnrmt_stamp", lambda: stamp, replace=True)
        OmegaConf.register_new_resolver("nnrmt_unless", _unless, replace=True)
        self._flags = flags = _flags_of(arguments)
        self._loader = _Composer([] if flags.config_dir is None else [Path(flags.config_dir)])
        self._hydra = Hydra("nnrmt", self._loader)
        self._name_jobs_by(())
        self._overrides = [] if flags.shell_completion else list(map(_as_typed, flags.overrides))
        self._config = self._loader.load_configuration(None, self._overrides, RunMode.MULTIRUN)

        settings = self._config.hydra
        self._is_a_query = bool(flags.cfg or flags.info or flags.shell_completion)
        self.is_sweep = not self._is_a_query and (
            flags.multirun or settings.mode is RunMode.MULTIRUN
        )
        settings.mode = RunMode.MULTIRUN if self.is_sweep else RunMode.RUN
        # Hydra would write its account of a run at once, over files that may have to stay.
        self._subdir, settings.output_subdir = settings.output_subdir, None
        self._context = HydraContext(self._loader, _ForgetfulCallbacks(self._config))
        self._check_mode()

    @_as_refusals()
    def run(self, work: Work) -> None:
        """Run the one job of a command without -m, or else answer --cfg or the like."""
        if self._is_a_query:
            self._answer()
            return
        config, callbacks = self._config, self._context.callbacks
        callbacks.on_run_start(config=config, config_name="config")
        task = partial(_task, work=work, subdir=self._subdir)
        try:
            outcome = run_job(task, config, "hydra.run.dir", None, self._context)
        except (FileExistsError, NotADirectoryError) as error:
            raise InputError(f"{error.filename} cannot be a folder: give another.") from None
        callbacks.on_run_end(config=config, config_name="config", job_return=outcome)
        if failure := _error_of(outcome):
            raise failure

    @_as_refusals()
    def grid(self) -> Grid:
        """Every combination of the swept values. A key that is given twice has its last value."""
        config, sweeper = self._config, self._config.hydra.sweeper
        if not sweeper._target_.endswith(".BasicSweeper"):
            raise InputError("a job gives a sweeper nothing to optimise: drop hydra/sweeper.")
        lines = [_as_typed(f"{key}={values}") for key, values in (sweeper.params or {}).items()]
        parsed = OverridesParser.create(self._loader).parse_overrides(lines + self._overrides)
        last = {each.key_or_group: each for each in parsed if not each.is_hydra_override()}
        swept = tuple(sorted(key for key, each in last.items() if each.is_sweep_override()))
        jobs = [list(job) for job in itertools.product(*map(_alternatives, last.values()))]
        self._loader.swept = swept
        self._name_jobs_by(swept)

        folder = Path(config.hydra.sweep.dir).absolute()
        requests: list[Request | None] = []
        chosen: dict[str, dict[str, None]] = {group: {} for group in GROUPS if group in swept}
        for job in jobs:
            root = self._loader.load_sweep_config(config, job)
            plain: Any = OmegaConf.to_container(root)
            needs_hydra = "${hydra" in str([plain.pop("hydra")["sweep"]["subdir"], plain])
            requests.append(None if needs_hydra else _request_of(root, root.hydra))
            for group, names in chosen.items():
                names[root.hydra.runtime.choices[group]] = None
        given = {key: (each.input_line or "").partition("=")[2] for key, each in last.items()}
        for group, names in chosen.items():
            require_taken(group, list(names), given)
        draws = config.get("figures") is not False
        return Grid(folder, swept, jobs, requests, OmegaConf.to_yaml(config), draws)

    @_as_refusals()
    def launch(self, jobs: Sequence[list[str]], work: Work, first: int) -> None:
        """Hand the jobs to the config's launcher, with numbers from `first` on."""
        config, callbacks = self._config, self._context.callbacks
        callbacks.on_multirun_start(config=config, config_name="config")
        task = partial(_task, work=work, subdir=self._subdir)
        launcher = Plugins.instance().instantiate_launcher(self._context, task, config)
        limits = len(jobs), config.hydra.sweeper.max_batch_size, _largest_array(launcher)
        size = min(filter(None, limits), default=1)
        deaths: list[BaseException] = []  # which do not stop the later batches
        for start in range(0, len(jobs), size):
            try:
                outcomes = launcher.launch(jobs[start : start + size], first + start)
            except Exception as error:
                if not _waited_for_the_others(launcher, error):
                    raise
                deaths.append(error)
                continue
            deaths += filter(None, map(_error_of, outcomes))
        if deaths:
            raise deaths[0]
        callbacks.on_multirun_end(config=config, config_name="config")

    def _answer(self) -> None:
        flags = self._flags
        if flags.cfg:
            self._hydra.show_cfg(None, self._overrides, flags.cfg, flags.package, flags.resolve)
        elif flags.info:
            self._hydra.show_info(flags.info, None, self._overrides)
        else:
            self._hydra.shell_completion("config", flags.overrides)

    def _check_mode(self) -> None:
        """Refuse several values without -m, and the other mode's folder, which has no effect."""
        parsed = _parse(self._overrides)
        if not self.is_sweep and (swept := [each for each in parsed if each.is_sweep_override()]):
            raise InputError(
                f"{swept[0].input_line} has several values: add -m to sweep, or [ ] if it takes "
                "a list."
            )
        keys, folders = {each.key_or_group for each in parsed}, ["hydra.run.dir", "hydra.sweep.dir"]
        wrong, right = folders if self.is_sweep else reversed(folders)
        if wrong in keys and right not in keys:
            mode = "with" if self.is_sweep else "without"
            raise InputError(f"{wrong} has no effect {mode} -m: use {right}.")

    @staticmethod
    def _name_jobs_by(swept: tuple[str, ...]) -> None:
        """Define ${nnrmt_job:}. A launcher takes the resolver along to its workers."""

        def name(*, _root_: DictConfig) -> str:
            request = _request_of(_root_, _root_.hydra)
            return job_name(request, request.cwd / _root_.hydra.sweep.dir, swept)

        OmegaConf.register_new_resolver("nnrmt_job", name, replace=True)


class _Composer(ConfigLoaderImpl):
    """The loader that Hydra asks for configs. Hydra itself composes only its own settings.

    swept: the keys that have several values. Where a group is among them, a key that was given
        for its other options is left out.
    """

    def __init__(self, folders: Sequence[Path]) -> None:
        self.folders = [folder.absolute() for folder in folders]
        self.swept: tuple[str, ...] = ()
        search_path = create_config_search_path(str(CONF))
        for folder in self.folders:
            if not folder.is_dir():
                raise InputError(f"--config-dir {folder} is not there: give a folder of configs.")
            search_path.prepend("command-line", f"file://{folder}", SearchPathQuery("schema"))
        super().__init__(search_path)

    def load_configuration(
        self, config_name: str | None, overrides: list[str], run_mode: RunMode, *_: Any, **__: Any
    ) -> DictConfig:
        parsed = _parse(overrides)
        own = [each for each in parsed if not each.is_hydra_override()]
        config, choices = self._compose(own)
        groups = [{f"override {g}": name} for g, name in choices.items() if g.startswith("hydra/")]
        block = {"defaults": ["_self_", *groups], "hydra": config["hydra"]}
        ConfigStore.instance().store(_SETTINGS, block)
        lines = [str(each.input_line) for each in parsed if each.is_hydra_override()]
        settings = super().load_configuration(_SETTINGS, lines, run_mode).hydra
        return _joined(config, choices, own, settings)

    def load_sweep_config(
        self, master_config: DictConfig, sweep_overrides: list[str]
    ) -> DictConfig:
        own = _parse(sweep_overrides)
        config, choices = self._compose(own)
        for group in set(GROUPS) & set(self.swept):
            if (takes := keys_of(group, choices[group])) is not None:
                config[group] = {key: value for key, value in config[group].items() if key in takes}
        root = _joined(config, choices, own, master_config.hydra)
        OmegaConf.copy_cache(master_config, root)  # so that ${now:} is the same in every job
        return root

    def get_group_options(
        self,
        group_name: str,
        results_filter: ObjectType | None = ObjectType.CONFIG,
        config_name: str | None = None,
        overrides: list[str] | None = None,
    ) -> list[str]:
        if group_name == "experiment" and results_filter is not ObjectType.GROUP:
            return list(options(group_name, self.folders))
        return super().get_group_options(group_name, results_filter)

    def _compose(self, overrides: Sequence[Override]) -> tuple[Config, dict[str, str]]:
        """The config and the choices that the overrides give, those with several values aside."""
        chosen: dict[str, str | None] = {}
        values: list[tuple[str, Any]] = []
        swept, known = [*self.swept], [*CHOICES, *base()]
        for each in overrides:
            key = each.get_key_element().lstrip("+~")
            is_group = key in CHOICES or (key not in known and bool(options(key, self.folders)))
            if not is_group and key.partition(".")[0] not in known:
                raise unknown_key(key, (each.input_line or "").partition("=")[2], known)
            if each.is_sweep_override():
                swept.append(key)
            elif is_group:
                chosen[key] = (
                    None if each.is_delete() or each.value() is None else str(each.value())
                )
            else:
                values.append((key, REMOVED if each.is_delete() else each.value()))
        config, choices = compose(chosen, self.folders)
        if missing := [group for group in GROUPS if group not in choices]:
            raise InputError(f"{missing[0]} has no value: give it one, as --help lists them.")
        for group in (group for group in GROUPS if not {group, "experiment"} & set(swept)):
            require_taken(group, [choices[group]], dict(values))
        return assign(config, values), choices


def _joined(
    config: Config, choices: dict[str, str], overrides: list[Override], settings: DictConfig
) -> DictConfig:
    """Our keys beside a copy of Hydra's settings, which then tell how the keys came about."""
    root = OmegaConf.create({key: value for key, value in config.items() if key != "hydra"})
    root.hydra = settings
    OmegaConf.set_readonly(root.hydra, False)
    root.hydra.overrides.task = [each.input_line for each in overrides]
    for group in CHOICES:
        root.hydra.runtime.choices[group] = choices.get(group)
    naming = root.hydra.job.config.override_dirname
    root.hydra.job.override_dirname = get_overrides_dirname(
        overrides, naming.exclude_keys, naming.item_sep, naming.kv_sep
    )
    OmegaConf.set_struct(root, True)
    return root


def _task(config: DictConfig, work: Work, subdir: str | None) -> None:
    """What Hydra runs for each job. `subdir` is where it would have written its account of it."""
    settings = HydraConfig.get()
    overrides, texts = settings.overrides.task, {}
    parts = {"config": config, "hydra": HydraConfig.instance().cfg, "overrides": overrides}
    for name, part in parts.items() if subdir is not None else ():
        texts[Path(str(subdir), f"{name}.yaml").as_posix()] = OmegaConf.to_yaml(part)
    job = Job(_request_of(config, settings), Path(settings.runtime.output_dir), companions=texts)
    work(job, settings.job.num if settings.mode is RunMode.MULTIRUN else 0)


def _request_of(root: DictConfig, settings: Any) -> Request:
    """A job's own keys as plain values, with each ${…} resolved. `settings` are Hydra's for it."""
    chosen = settings.runtime.choices
    keys = (str(key) for key in root if key != "hydra")
    nodes = {key: OmegaConf.select(root, key, default=None) for key in keys}
    config = {
        key: OmegaConf.to_container(node, resolve=True) if OmegaConf.is_config(node) else node
        for key, node in nodes.items()
    }
    choices = {group: chosen[group] for group in CHOICES if chosen.get(group)}
    overridden = tuple(each.key_or_group for each in _parse(list(settings.overrides.task)))
    return Request(config, Path(settings.runtime.cwd), choices, overridden)


class _ForgetfulCallbacks(Callbacks):
    """The user's callbacks. A job's config is dropped after them, or a sweep would keep each."""

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **kwargs: Any) -> None:
        super().on_job_end(config, job_return, **kwargs)
        job_return.hydra_cfg = job_return.cfg = None


def _error_of(outcome: JobReturn) -> BaseException | None:
    """What a job did not catch, without the line that `return_value` would print first."""
    return outcome._return_value if outcome.status is JobStatus.FAILED else None


def _waited_for_the_others(launcher: object, error: Exception) -> bool:
    """Wait for the jobs that submitit's launcher leaves running when it meets a dead one.

    It offers no hook for that, but the list `jobs` of its `launch` is in the traceback.
    """
    jobs = [
        job
        for frame, _ in traceback.walk_tb(error.__traceback__)
        if frame.f_locals.get("self") is launcher and "submitit" in type(launcher).__module__
        for job in frame.f_locals.get("jobs", ())
    ]
    for job in jobs:
        job.wait()
    return bool(jobs)


def _largest_array(launcher: object) -> int | None:
    """How many jobs the launcher takes at once. Slurm rejects an array beyond its own limits."""
    if type(launcher).__name__ != "SlurmLauncher":
        return None
    shown = subprocess.getoutput("scontrol show config")
    limits = re.findall(r"(?:MaxArraySize|max_array_tasks) *= *(\d+)", shown)
    return max(min(map(int, limits), default=_SLURMS_LARGEST_ARRAY), 1)


def _unless(default: int, *rivals: str, _parent_: DictConfig) -> int | None:
    """${nnrmt_unless:…}: a launcher's default, unless an option that excludes it is given."""
    more = {key.replace("-", "_"): v for key, v in _parent_.additional_parameters.items()}
    return None if any(more.get(key, _parent_.get(key)) is not None for key in rivals) else default


class _FlagParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}: see nnrmt --help.")


def _flags_of(arguments: Sequence[str]) -> argparse.Namespace:
    """Hydra's flags, which may stand anywhere among the overrides."""
    parser = _FlagParser(add_help=False)
    parser.add_argument("overrides", nargs="*")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--run", "-r", action="store_true")
    mode.add_argument("--multirun", "-m", action="store_true")
    mode.add_argument("--cfg", "-c", choices=["job", "hydra", "all"])
    mode.add_argument("--info", "-i", choices=["plugins", "searchpath"], nargs="?", const="plugins")
    mode.add_argument("--shell-completion", "-sc", action="store_true")
    parser.add_argument("--resolve", action="store_true")
    parser.add_argument("--package", "-p")
    parser.add_argument("--config-dir", "-cd")
    return parser.parse_intermixed_args(arguments)


def _as_typed(text: str) -> str:
    """An override as users type it, put as Hydra's grammar wants it: a path needs no quotes."""
    key, is_assigned, value = text.partition("=")
    if key in CHOICES and value.startswith("["):
        if key != "study":
            raise InputError(f"{text} is a list, and a run takes one: sweep with -m {key}=a,b.")
        key = "study.name"
    if not is_assigned:
        return text
    try:
        _parse([f"{key}={value}"])
    except OverrideParseException:
        if value.startswith(("[", "{", "'", '"')) or "," in value:
            raise InputError(
                f"{text} cannot be read: close its brackets, or put text with a comma in inner "
                f"quotes, as in \"{key}='a,b'\"."
            ) from None
        value = QuotedString(value, Quote.single).with_quotes()
    return f"{key}={value}"


def _alternatives(override: Override) -> list[str]:
    """The overrides, of one value each, that an override with several values stands for."""
    if not override.is_sweep_override():
        return [str(override.input_line)]
    if not override.is_discrete_sweep():
        raise InputError(f"{override.input_line} has no list of values: give a,b or range(…).")
    return [f"{override.get_key_element()}={value}" for value in override.sweep_string_iterator()]


def _parse(overrides: list[str]) -> list[Override]:
    return OverridesParser.create().parse_overrides(overrides)
