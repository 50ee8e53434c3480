"""A Ray of our own that stays private: on loopback, silent, and out of the user's home."""

from __future__ import annotations

import contextlib
import logging
import os
import secrets
import site
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

from harness.node.janitor import Janitor
from harness.signals import postponing_stops

# The built-in suites need four ranks, even on two cores, and learn little from more than eight.
_FEWEST_CPU_SLOTS = 4
_MOST_CPU_SLOTS = 8
# Ray's sockets lie some 70 characters below its directory, and a socket's path holds 107.
_LONGEST_TEMP_PATH = 16
_UNUSED_SERVICES = ("start_api_server", "start_monitor", "start_log_monitor")
_WORKER = str(Path(__file__).absolute().with_name("worker.py"))
_RAYLET_OPTIONS = (
    "--num_prestart_python_workers=1",  # for our one actor
    # A raylet insists on two agents, and waits for their ports. `cat` ends with it, as they do.
    '--dashboard_agent_command=sh -c "exec cat"',
    '--runtime_env_agent_command=sh -c "exec cat"',
    "--metrics-agent-port=-1",
    "--metrics_export_port=-1",
    "--dashboard_agent_listen_port=-1",
    "--runtime_env_agent_port=-1",
)


@contextlib.contextmanager
def embedded_ray() -> Iterator[dict[str, str]]:
    """Start Ray, and yield the variables that give ranks the user's own environment back."""
    parent = tempfile.gettempdir()
    parent = parent if len(parent) <= _LONGEST_TEMP_PATH else "/tmp"
    directory = Path(tempfile.mkdtemp(prefix="rankcheck-", dir=parent))
    janitor = Janitor(directory)
    # Without this file in its home, a Ray head probes the cloud metadata addresses.
    (directory / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    restored = {"HOME": os.path.expanduser("~")}
    private = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps Ray on loopback, on Linux too
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_TMPDIR": str(directory),
        "RAY_enable_worker_prestart": "1",
        "RAY_prestart_worker_first_driver": "0",
        "RAY_enable_metrics_collection": "0",
        "RAY_memory_monitor_refresh_ms": "0",  # it kills the supervisor; ours ends the rank
        "RAY_worker_niceness": "0",  # ranks would inherit Ray's 15
        "RAY_raylet_start_wait_time_s": "300",  # Ray's 30 s are too few on a busy machine
    }
    try:
        # Ray would import pyarrow, pydantic and starlette, to send values that we never send.
        with _variables(private), mock.patch("ray.util.serialization_addons.apply"):
            from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

            AuthenticationTokenLoader.instance().reset_cache()  # of an earlier Ray in this process
            try:
                # Python finds `pip install --user` packages through the home directory.
                home = {"PYTHONUSERBASE": site.getuserbase(), "HOME": str(directory)}
                with _variables(home), _without_unused_services():
                    init_ray(
                        _skip_env_hook=True,  # there is no agent to build an environment
                        address="local",
                        num_cpus=cpu_slots(),
                        object_store_memory=200_000_000,
                        include_dashboard=False,
                        _temp_dir=str(directory),
                    )
                yield restored
            finally:
                _shut_down()
    finally:
        janitor.close()


def init_ray(**options: Any) -> None:
    """Interrupted halfway, Ray leaves processes behind; and it would exit 15 on SIGTERM."""
    import ray

    with postponing_stops(), mock.patch("ray._private.utils.set_sigterm_handler"):
        ray.init(log_to_driver=False, logging_level=logging.ERROR, **options)


def _shut_down() -> None:
    """Ray's processes hold nothing to save, and would take most of a second to leave politely."""
    import ray
    from ray._private.node import Node

    kill_all = Node.kill_all_processes
    with mock.patch.object(
        Node, "kill_all_processes", lambda node, **_: kill_all(node, check_alive=False, wait=True)
    ):
        ray.shutdown()


@contextlib.contextmanager
def _variables(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextlib.contextmanager
def _without_unused_services() -> Iterator[None]:
    """`ray.init` has no switch for these, and together they cost seconds of start-up."""
    from ray._private import node, ray_constants, services, utils

    start = services.start_ray_process

    def start_lightly(command: list[str], kind: str, **options: Any) -> Any:
        if kind == ray_constants.PROCESS_TYPE_RAYLET:
            command = [*command, *_RAYLET_OPTIONS]
        return start(command, kind, **options)

    idle: dict[str, Any] = dict.fromkeys(_UNUSED_SERVICES, lambda *_, **__: None)
    with (
        mock.patch.multiple(node.Node, **idle),
        mock.patch.object(services, "start_ray_process", start_lightly),
        mock.patch.object(ray_constants, "SETUP_WORKER_FILENAME", _WORKER),
        mock.patch.object(utils, "get_dashboard_dependency_error", ImportError),
        # Ray reads these once, and the caller's program may have imported it before us.
        mock.patch.multiple(
            ray_constants, ENABLE_RAY_CLUSTER=False, RAY_ENABLE_UV_RUN_RUNTIME_ENV=False
        ),
    ):
        yield


def cpu_slots() -> int:
    return min(max(len(os.sched_getaffinity(0)), _FEWEST_CPU_SLOTS), _MOST_CPU_SLOTS)


def has_nvidia_hardware() -> bool:
    """True even when the driver is broken, which must not look like a machine without GPUs."""
    for device in Path("/sys/bus/pci/devices").glob("*"):
        with contextlib.suppress(OSError):
            vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
            if vendor.strip() == "0x10de" and kind.startswith("0x03"):
                return True
    return any(map(os.path.exists, ("/dev/nvidiactl", "/proc/driver/nvidia", "/dev/dxg")))
