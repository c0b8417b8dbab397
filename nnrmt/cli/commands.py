"""The commands that work on a folder. Anything else goes to Hydra."""

from pathlib import Path

from nnrmt.cli.application import closing_lines, launch
from nnrmt.cli.job import Job
from nnrmt.errors import InputError
from nnrmt.reporting.record import RECORD, read_record
from nnrmt.running.request import Request
from nnrmt.sweeps.launch import SWEEP_CONFIG, register_resolvers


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
    text, sweep = summarise(folder)
    print(text)
    return 0 if sweep.is_whole else 1


def repeat(folder: Path, destination: Path) -> int:
    record = read_record(folder)
    if "config" not in record:
        raise InputError(f"{folder} has no readable {RECORD}: give the folder of one run or job.")
    if (destination / SWEEP_CONFIG).exists():
        raise InputError(f"{destination} holds a sweep: give another folder.")
    job = Job(Request.stored(record, folder), destination.absolute())
    print(job.run(), closing_lines(job.folder), sep="\n\n")
    return 0
