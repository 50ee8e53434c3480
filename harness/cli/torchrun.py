"""Lets `exec` stand where `torchrun` stood, with the flags left as they were."""

from __future__ import annotations

import inspect
import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from harness.errors import UsageError
from harness.model.launchers import Launcher
from harness.plan.overrides import count

if TYPE_CHECKING:
    from harness.plan.request import Request

_SIZES = "nproc-per-node nnodes"
# These say where the nodes meet, which only the cluster knows.
_MEETING = "standalone node-rank master-addr master-port local-addr rdzv-backend rdzv-endpoint "
_MEETING += "rdzv-id rdzv-conf"
# These take the real torchrun.
_OTHERS = "max-restarts monitor-interval start-method role no-python run-path log-dir redirects "
_OTHERS += "tee local-ranks-filter logs-specs event-log-handler numa-binding signals-to-handle "
_OTHERS += "duplicate-stdout-filters duplicate-stderr-filters virtual-local-rank shutdown-timeout"
_SWITCHES = ("standalone", "no-python", "run-path", "virtual-local-rank")
_ALSO = {"redirects": ["-r"], "tee": ["-t"], "nproc-per-node": ["--nproc"]}


def torchrun_options(**values: Any) -> dict[str, Any]:
    """Those that were given, by their flags."""
    return {name.replace("_", "-"): value for name, value in values.items() if value}


def _option(flag: str) -> inspect.Parameter:
    name = flag.replace("-", "_")
    spellings = dict.fromkeys([f"--{flag}", f"--{name}", *_ALSO.get(flag, ())])
    kind, default = (bool, False) if flag in _SWITCHES else (str, "")
    annotation = Annotated[kind, Option(*spellings, hidden=True)]  # type: ignore[valid-type]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )


torchrun_options.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [_option(flag) for flag in f"{_SIZES} {_MEETING} {_OTHERS}".split()]
)


def with_torchrun_flags(request: Request, flags: dict[str, Any]) -> Request:
    parameters, per_node = dict(request.parameters), request.gpus_per_node
    if (nproc := flags.pop("nproc-per-node", "auto")) not in ("auto", "gpu", "cpu", "xpu"):
        if per_node or not nproc.isdecimal() or not int(nproc):
            raise UsageError("--nproc-per-node takes a number from 1, in place of --gpus-per-node.")
        if "nnodes" in flags or parameters:
            per_node = int(nproc)
        else:
            parameters = {"ranks": [nproc], "nodes": ["1"]}
    if nodes := flags.pop("nnodes", None):
        if "nodes" in parameters:
            raise UsageError("--nnodes and --nodes are the same option. Give one of them.")
        parameters["nodes"] = [str(count("nodes", nodes.rpartition(":")[2]))]
    if unused := [f"--{flag}" for flag in _MEETING.split() if flags.pop(flag, None)]:
        print(
            f"note: rankcheck joins the ranks itself, without {', '.join(unused)}", file=sys.stderr
        )
    request = replace(request, parameters=parameters, gpus_per_node=per_node)
    if not flags:
        return request
    words = [f"--{flag}" + f"={value}" * (flag not in _SWITCHES) for flag, value in flags.items()]
    if request.launcher == Launcher.COMMAND and "no-python" not in flags:
        raise UsageError(f"{words[0]} is torchrun's, so it belongs in the launch line, after --.")
    return replace(
        request,
        script="torchrun",
        arguments=[*words, *["-m"] * request.module, str(request.script), *request.arguments],
        launcher=Launcher.COMMAND,
        module=False,
        parameters={"ranks": ["all" if "nodes" in parameters else "node"]} | parameters,
    )
