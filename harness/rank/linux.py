"""The Linux process controls that containment rests on, and glibc's resolver."""

from __future__ import annotations

import contextlib
import ctypes
import ipaddress
import os
import signal
from collections import defaultdict
from collections.abc import Iterator

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_PTRACER = 0x59616D61

_libc = ctypes.CDLL(None)


def _prctl(option: int, value: int) -> None:
    _libc.prctl(option, *(ctypes.c_ulong(argument) for argument in (value, 0, 0, 0)))


def die_with(parent: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os.kill(os.getpid(), signal.SIGKILL)


def adopt_orphans() -> None:
    """Make descendants that lose their parent our children, whatever session they are in."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def allow_inspection_by(pid: int) -> None:
    """Let py-spy, started by `pid`, read this process where Yama would refuse an ordinary user."""
    _prctl(_PR_SET_PTRACER, pid)


def record_exit_status(path: os.PathLike[str]) -> None:
    """Have glibc append it to a file, as one byte. Python's own exit handlers never learn it."""
    libc = ctypes.CDLL(None)
    libc.fopen.restype = ctypes.c_void_p
    if hasattr(libc, "on_exit") and (file := libc.fopen(os.fsencode(path), b"ae")):
        libc.on_exit(libc.fputc, ctypes.c_void_p(file))


def descendants(root: int) -> list[int]:
    children = defaultdict(list)
    for name in os.listdir("/proc"):
        if name.isdigit():
            with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:
                children[int(stat.read().rpartition(b")")[2].split()[1])].append(int(name))
    found = list(children[root])
    for pid in found:
        found.extend(children[pid])
    return found


# For a launcher's own process. glibc then still reads the hosts file, and asks nobody.
NO_QUERIES = {"RES_OPTIONS": "attempts:0"}


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


@contextlib.contextmanager
def no_queries_on_loopback() -> Iterator[None]:
    """Keep a rendezvous on loopback from sending queries to a name server.

    torch's TCPStore looks up the name of ::ffff:127.0.0.1, which no hosts file has, just to log it.
    Only this thread and this block are affected, since the job itself may need names resolved.
    """
    libc = ctypes.CDLL(None)
    if not is_loopback(os.environ.get("MASTER_ADDR", "")) or not hasattr(libc, "__res_init"):
        yield
        return
    libc["__res_init"]()
    state = libc["__res_state"]
    state.restype = ctypes.POINTER(ctypes.c_int)
    fields = state()  # struct __res_state starts with `retrans` and `retry`
    attempts, fields[1] = fields[1], 0
    try:
        yield
    finally:
        fields[1] = attempts
