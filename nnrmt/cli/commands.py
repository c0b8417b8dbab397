"""What the command line can do: a run, a sweep, and the commands that work on a stored folder."""

import secrets
import shlex
import shutil
import sys
from datetime import datetime
from pathlib import Path

from nnrmt.cli.hydra_adapter import Application
from nnrmt.errors import InputError
from nnrmt.reporting.record import RECORD, read_record
from nnrmt.running.request import Job, Request
from nnrmt.sweeps.resuming import begin
from nnrmt.sweeps.summary import summarise


def dispatch(arguments: list[str]) -> int:
    """Carry out a command line, and return its exit status."""
    own_folder = Path("outputs", new_stamp())
    try:
        match arguments:
            case ["summarize" | "summarise", folder]:
                return _summarize(Path(folder))
            case ["repeat", folder]:
                return _repeat(Path(folder), own_folder)
            case ["repeat", folder, destination]:
                return _repeat(Path(folder), Path(destination))
        application = Application(arguments, own_folder.name)
        if application.is_sweep:
            return _sweep(application)
        application.run(_run)
        return 0
    except InputError:
        if not any(own_folder.glob(f"*/{RECORD}")):  # a refusal leaves nothing behind
            shutil.rmtree(own_folder, ignore_errors=True)
        raise


def new_stamp() -> str:
    """The name of a command's own folder, whose random end keeps it from any other's."""
    return f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{secrets.token_hex(3)}"


def _run(job: Job, number: int = 0) -> None:
    job.require_free_folder()
    print(job.run(), _closing_lines(job.folder), sep="\n\n")


def _repeat(folder: Path, destination: Path) -> int:
    record = read_record(folder)
    if "config" not in record:
        raise InputError(f"{folder} has no readable {RECORD}: give the folder of one run or job.")
    _run(Job(Request.stored(record, folder), destination.absolute()))
    return 0


def _summarize(folder: Path) -> int:
    if "config" in read_record(folder):
        raise InputError(f"{folder} holds one run, not a sweep: its results.csv is all there is.")
    text, sweep = summarise(folder)
    print(text)
    return 0 if sweep.is_whole else 1


def _sweep(application: Application) -> int:
    grid = application.grid()
    folder, draw = grid.folder, grid.draws
    worker, queue = begin(folder, grid.requests, grid.swept, grid.config, draw)
    try:
        application.launch([grid.jobs[k] for k in queue], worker, worker.launch.jobs - len(queue))
    except KeyboardInterrupt:
        print(f"\nTo resume: hydra.sweep.dir={_shown(folder)}", file=sys.stderr)
        raise
    except OSError:
        raise
    except InputError:
        _end_sweep(folder, draw)
        raise
    except Exception as error:  # a worker died, or the scheduler failed; the other results stand
        print(f"nnrmt: the launcher stopped: {error}", file=sys.stderr)
        _end_sweep(folder, draw)
        return 1
    return _end_sweep(folder, draw)


def _end_sweep(folder: Path, draw: bool) -> int:
    text, sweep = summarise(folder, draw)
    if sweep.running:
        text += f"\nOnce those that are running have ended: nnrmt summarize {_shown(folder)}"
    elif sweep.unfinished or sweep.not_begun:
        text += f"\nTo run only the others, repeat with hydra.sweep.dir={_shown(folder)}"
    print(f"\n{text}\n\n{_closing_lines(folder)}")
    return 0 if sweep.is_whole else 1


def _closing_lines(folder: Path) -> str:
    return (
        f"Results are in {_shown(folder)}\n"
        f"To see them: tensorboard --logdir {_shown(folder)}\n"
        # TensorBoard's default smoothing would bend curves that have a point for each width.
        "   and open: http://localhost:6006/?smoothing=0#custom_scalars&_smoothingWeight=0"
    )


def _shown(folder: Path) -> str:
    is_below = folder.is_relative_to(Path.cwd())
    return shlex.quote(str(folder.relative_to(Path.cwd()) if is_below else folder))
