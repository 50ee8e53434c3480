"""Copies a process's output into a CappedLog on its way to where it was going.

The copying is done by a process of its own, which is nobody's child and takes no signal. It ends
when the last writer does, so a crash loses no output and the job needs nothing else to stay alive.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import subprocess
import sys
from pathlib import Path

from harness.paths import START_SCRIPT
from harness.rank.capped_log import CappedLog


def tee(log: Path) -> tuple[int, int]:
    """Descriptors to write to in place of this process's 1 and 2."""
    (out, new_out), (err, new_err) = os.pipe(), os.pipe()
    try:
        subprocess.run(
            [sys.executable, "-IS", START_SCRIPT, "tee", str(log), str(out), str(err)],
            stdin=subprocess.DEVNULL,
            pass_fds=(out, err),
            start_new_session=True,
            check=True,
        )
    finally:
        os.close(out)
        os.close(err)
    return new_out, new_err


def main() -> None:
    # Slurm and systemd signal every process of a job, which may still have something to say.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    path, onward = Path(sys.argv[1]), {int(sys.argv[2]): 1, int(sys.argv[3]): 2}
    log = CappedLog(path)
    if os.fork():
        os._exit(0)
    poller = select.poll()
    for source in onward:
        poller.register(source, select.POLLIN)
    while onward:
        for source, _ in poller.poll():
            if data := os.read(source, 1 << 16):
                log.write(data)
                _pass_on(data, onward[source])
            else:
                poller.unregister(source)
                del onward[source]


def _pass_on(data: bytes, descriptor: int) -> None:
    with contextlib.suppress(OSError):  # A reader that has left is no reason to stop the job.
        while data:
            try:
                data = data[os.write(descriptor, data) :]
            except BlockingIOError:
                select.select([], [descriptor], [])
