"""The commands that work on a folder. Anything else goes to Hydra."""

from pathlib import Path

from nnrmt.cli.application import closing_lines, launch
from nnrmt.config.fingerprint import digests
from nnrmt.errors import InputError
from nnrmt.reporting.record import RECORD, read_record
from nnrmt.sweeps.launch import register_resolvers


def dispatch(arguments: list[str]) -> int:
    match arguments:
        case ["summarize" | "summarise", folder]:
            return summarize(Path(folder))
        case ["repeat", folder]:
            return repeat(Path(folder), Path("outputs", register_resolvers()))
        case ["repeat", folder, destination]:
            return repeat(Path(folder), Path(destination))
    return launch(arguments)


def summarize(folder: Path) -> int:
    from nnrmt.sweeps.summary import summarise

    if (folder / RECORD).exists():
        raise InputError(f"{folder} holds one run, not a sweep: its results.csv is all there is.")
    print(summarise(folder)[0])
    return 0


def repeat(folder: Path, destination: Path) -> int:
    """The stored config again, on the device and the back end that the run had."""
    from nnrmt.config.job import Job

    record = read_record(folder)
    if "config" not in record:
        raise InputError(f"{folder} has no readable {RECORD}: give the folder of one run or job.")
    config = record["config"] | {key: record[key] for key in ("device", "backend") if key in record}
    # The files are where the run was started or, if its folder has moved, here.
    homes = [
        home for home in ((folder.resolve() / record["cwd"]).resolve(), Path.cwd()) if home.is_dir()
    ]
    cwd = next((home for home in homes if digests(config, home) == record["files"]), None)
    if cwd is None:
        now = digests(config, homes[0])
        changed = ", ".join(sorted({name for name, _ in now.items() ^ record["files"].items()}))
        raise InputError(
            f"{changed} changed or moved since that run: restore it, or start a new run."
        )
    job = Job(config, destination.absolute(), cwd, record["choices"], tuple(record["overridden"]))
    print(job.run(), closing_lines(job.folder), sep="\n\n")
    return 0
