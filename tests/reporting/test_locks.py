"""Locks on a file system that has no flock."""

import errno
import os
import threading
import time

import pytest
from filelock import Timeout

from nnrmt.reporting import locks

LEASE = 0.5


@pytest.fixture(autouse=True)
def no_flock(monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", flock)
    monkeypatch.setattr(locks, "_LEASE_SECONDS", LEASE)


def leave_the_lease_of_a_killed_job(folder):
    """It was on another node, so that its process cannot be looked for."""
    with locks.locked(folder):
        marker = (folder / ".nnrmt_lease").read_bytes()
    host = os.uname().nodename.encode()
    assert host in marker
    (folder / ".nnrmt_lease").write_bytes(marker.replace(host, b"another-node"))


def test_a_killed_job_on_another_node_does_not_block_a_resume(command):
    line = "-m study=kernels kernels=[ck] theory=cheap n=5 dim=4 width=6 trials=1"
    (job,) = (path.parent for path in command(line).folder.glob("*/run.json"))
    (job / "results.csv").unlink()
    leave_the_lease_of_a_killed_job(job)
    assert len(command(line).table) and not locks.is_locked(job)


def test_a_killed_job_does_not_count_as_running(here):
    leave_the_lease_of_a_killed_job(here)
    os.utime(here / ".nnrmt_lease", (0, time.time() - 2 * LEASE))
    assert not locks.is_locked(here)


def test_a_live_job_keeps_its_folder_beyond_one_lease(here):
    errors = []

    def contend():
        with pytest.raises(Timeout) as caught:
            locks.acquire(here, 2.5 * LEASE)
        errors.append(caught.value)

    with locks.locked(here), locks.locked(here):
        (other := threading.Thread(target=contend)).start()
        other.join()
        assert errors and locks.is_locked(here)
    assert not locks.is_locked(here)
