"""The options that several commands share."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer import Option

from harness.comparison.statistics import LOOKS
from harness.errors import UsageError
from harness.model.orders import ClusterOptions
from harness.plan.overrides import count, parse_assignments, split_values

_BUDGET_MINUTES = 10.0


def cluster_options(
    address: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="A Ray head. Default: RAY_ADDRESS, else an embedded Ray."),
    ] = None,
    backend: Annotated[
        str | None, Option(metavar="nccl|gloo", help="Default: nccl, or gloo on a PC with no GPU.")
    ] = None,
    hosts: Annotated[str, Option(metavar="A,B", help="Use only these nodes.")] = "",
    exclude: Annotated[str, Option(metavar="A,B", help="Leave out these nodes.")] = "",
    label: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="Use only nodes with this Ray label.")
    ] = None,
    share_gpu: Annotated[
        bool, Option("--share-gpu", help="Put several ranks on one GPU; timings won't compare.")
    ] = False,
    wait: Annotated[
        float, Option(metavar="S", min=0, help="How long to wait for GPUs that are in use.")
    ] = 600,
) -> ClusterOptions:
    for pair in label or ():
        if "=" not in pair:
            raise UsageError(f"can't read --label {pair!r}. Write --label KEY=VALUE.")
    labels = dict(pair.split("=", 1) for pair in label or ())
    nodes = split_values(hosts), split_values(exclude)
    return ClusterOptions(address, backend, *nodes, labels, share_gpu, wait)


def placement_options(
    matrix: Annotated[str | None, Option(metavar="FILE", help="The stacks to run on.")] = None,
    stack: Annotated[
        list[str] | None, Option(metavar="NAME", help="Only this stack of the matrix.")
    ] = None,
    ranks: Annotated[
        str | None, Option(metavar="N,M", help="Rank counts; also `node` and `all`.")
    ] = None,
    nodes: Annotated[str | None, Option(metavar="N", help="Spread ranks over N nodes.")] = None,
    gpus_per_node: Annotated[
        int | None, Option(metavar="K", min=1, help="Put K ranks on each node.")
    ] = None,
    repeat: Annotated[
        str,
        Option(
            metavar="N|auto",
            help="Launch each case N times, alone on its nodes; or until its speed is settled.",
        ),
    ] = "1",
    budget: Annotated[
        float | None,
        Option(metavar="MINUTES", min=0, help="For --repeat auto's further rounds. Default: 10."),
    ] = None,
    tag: Tags = None,
) -> dict[str, Any]:
    sizes = {}
    for name, text in (("ranks", ranks), ("nodes", nodes)):
        if text is not None:
            sizes[name] = [str(count(name, value)) for value in split_values(text) or [text]]
    return {
        "matrix": matrix,
        "stacks": stack or [],
        "parameters": sizes,
        "gpus_per_node": gpus_per_node,
        "tags": tag or [],
        **_repeats(repeat, budget),
    }


def _repeats(repeat: str, budget: float | None) -> dict[str, Any]:
    if repeat == "auto":
        return {"repeat": LOOKS[0], "budget": _BUDGET_MINUTES if budget is None else budget}
    if budget is not None:
        raise UsageError("--budget limits --repeat auto. Give both, or neither.")
    if not repeat.strip().isdecimal() or int(repeat) < 1:
        raise UsageError(f"--repeat takes a number from 1, or auto; got {repeat!r}.")
    return {"repeat": int(repeat)}


def suite_options(
    profile: Annotated[
        str, Option(metavar="quick|full|bench", help="A sample, the whole grid, or timings.")
    ] = "quick",
    expression: Annotated[
        str | None, Option("-k", metavar="EXPR", help="Cases whose id matches: 'zero and stage=3'.")
    ] = None,
    parameter: Annotated[
        list[str] | None, Option("-p", metavar="NAME=V1,V2", help="Replace a parameter's values.")
    ] = None,
) -> dict[str, Any]:
    parameters = parse_assignments(parameter or [])
    return {"profile": profile, "expression": expression, "parameters": parameters}


def patience_options(
    timeout: Annotated[
        float | None,
        Option(
            metavar="S", min=0.1, help="The longest that a case may take. A suite's default: 900."
        ),
    ] = None,
    stall: Stall = 30,
    exclusive: Annotated[
        bool, Option("--exclusive", help="Give each case its nodes to itself.")
    ] = False,
) -> dict[str, Any]:
    return {"timeout": timeout, "stall": stall, "exclusive": exclusive}


Targets = Annotated[
    list[str] | None,
    typer.Argument(metavar="[SUITE or FILE]...", help="Default: every built-in suite."),
]
Out = Annotated[
    str | None, Option(metavar="DIR", help="The run directory. Default: a new one in reports/.")
]
Stall = Annotated[
    float, Option(metavar="S", min=1, help="Call it a hang after S seconds without progress.")
]
Tags = Annotated[
    list[str] | None, Option(metavar="NAME[=VALUE]", help="A note for compare and history.")
]
Resume = Annotated[str | None, Option(metavar="DIR", help="Finish a run that was cut short.")]


def merged(*groups: dict[str, Any]) -> dict[str, Any]:
    """The fields of a Request. -p, --ranks and --nodes all give `parameters`."""
    fields = {name: value for group in groups for name, value in group.items()}
    given = (group.get("parameters", {}) for group in groups)
    return fields | {
        "parameters": {name: values for part in given for name, values in part.items()}
    }


def _evaluated(annotation: Any, function: Callable[..., Any]) -> Any:
    return eval(annotation, function.__globals__) if isinstance(annotation, str) else annotation


def with_options(
    **groups: Callable[..., Any],
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Give a command each group's options, and pass it the group's result under its name."""

    def parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
        return [
            parameter.replace(
                kind=inspect.Parameter.KEYWORD_ONLY,
                annotation=_evaluated(parameter.annotation, function),
            )
            for parameter in inspect.signature(function).parameters.values()
            if parameter.name not in groups
        ]

    def extend(command: Callable[..., Any]) -> Callable[..., Any]:
        own = {name: parameters(group) for name, group in groups.items()}

        @functools.wraps(command)
        def extended(**values: Any) -> Any:
            results = {
                name: group(**{option.name: values.pop(option.name) for option in own[name]})
                for name, group in groups.items()
            }
            return command(**values, **results)

        options = [*parameters(command), *(option for group in own.values() for option in group)]
        extended.__signature__ = inspect.Signature(options)  # type: ignore[attr-defined]
        extended.__annotations__ = {option.name: option.annotation for option in options}
        return extended

    return extend
