"""The cases of a user's own job: a script, a module, or a whole launch line."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from harness.errors import UsageError, unknown
from harness.model.launchers import FOR_SCRIPTS, Launcher
from harness.model.specs import Case, case_id
from harness.plan.cases import Choice, placements_of
from harness.plan.request import Request

_NODES = re.compile(r"(?:^| )--(?:nnodes|num[-_]machines|num[-_]nodes)[= ](\d+)(?: |$)")
_LAUNCHERS = ("torchrun", "accelerate", "deepspeed", "ds")


def job_cases(request: Request, choice: Choice, sizes: Sequence[int]) -> list[Case]:
    """Like `torchrun --nproc-per-node gpu`, a job gets whole nodes unless it is told otherwise."""
    word = str(request.script)
    if request.launcher == Launcher.COMMAND:
        return _command_cases([word, *request.arguments], choice, sizes)
    if request.module and not all(part.isidentifier() for part in word.split(".")):
        raise UsageError(f"-m takes a module's name, as in pkg.train; got {word!r}.")
    script = Path(os.path.abspath(request.path(word)))
    if not request.module and not script.is_file():
        beside = [file.name for file in script.parent.glob("*.py")]
        raise UsageError(f"{word} is not a file: {unknown('script', script.name, beside)}")
    if request.launcher not in FOR_SCRIPTS:
        raise UsageError(unknown("launcher", request.launcher, FOR_SCRIPTS))
    name = word if request.module else script.stem
    return [
        Case(
            id=case_id(name, placement),
            suite=name,
            file="" if request.module else str(script),
            function=None,
            ranks=placement["ranks"],
            nodes=placement.get("nodes"),
            start=FOR_SCRIPTS[request.launcher],
            arguments=request.arguments,
            program=word if request.module else "",
        )
        for placement in _placements(choice, sizes)
    ]


def command_case(words: Sequence[str], ranks: int, nodes: int) -> Case:
    """Its ranks are known only once it runs, so its id leaves them out."""
    name = _name_of(words)
    return Case(
        id=case_id(name, {"nodes": nodes}),
        suite=name,
        file="",
        function=None,
        ranks=ranks,
        nodes=nodes,
        start=Launcher.COMMAND,
        arguments=list(words[1:]),
        program=words[0],
    )


def check_program(word: str) -> None:
    """For a command that runs on this machine."""
    if shutil.which(word):
        return
    if os.path.isfile(word):
        runner = "python" if word.endswith(".py") else "sh"
        raise UsageError(f"{word} is not a program on PATH. Write `-- {runner} {word}`.")
    if word in _LAUNCHERS:
        raise UsageError(f"{word} is not on PATH. Activate its environment, or give its full path.")
    raise UsageError(f"can't find {word}: {unknown('program', word, _LAUNCHERS[:3])}")


def files_named(case: Case) -> list[Path]:
    """What a command or a module may need on a node: its directory, and scripts that it names."""
    words = [case.program, *case.arguments]
    named = (Path(os.path.abspath(word)) for word in words if word.endswith((".py", ".sh")))
    return [Path.cwd(), *filter(os.path.isfile, named)]


def _command_cases(words: Sequence[str], choice: Choice, sizes: Sequence[int]) -> list[Case]:
    if os.path.isfile(words[0]):
        check_program(words[0])
    sized = bool(choice.gpus_per_node) or "ranks" in choice.parameters
    if (nodes := _nodes_named(words)) and "nodes" not in choice.parameters:
        choice = replace(choice, parameters=choice.parameters | {"nodes": [nodes]})
    cases = []
    for placement in _placements(choice, sizes):
        case = command_case(words, placement["ranks"], placement.get("nodes", 1))
        if sized:
            name = case_id(case.suite, placement)
            case = replace(case, id=name, nodes=placement.get("nodes"), sized=True)
        cases.append(case)
    return cases


def _placements(choice: Choice, sizes: Sequence[int]) -> list[dict[str, int]]:
    return placements_of(["all" if "nodes" in choice.parameters else "node"], [], choice, sizes)


def _nodes_named(words: Sequence[str]) -> str | None:
    """By a launcher's own flag. What follows the script is the script's."""
    ends = (index for index, word in enumerate(words) if word.endswith(".py"))
    found = _NODES.search(" ".join(words[: next(ends, None)]))
    launched = os.path.basename(words[0]) in _LAUNCHERS or "torch.distributed.run" in words
    return found[1] if found and launched else None


def _name_of(words: Sequence[str]) -> str:
    words = [part for word in words for part in word.split()] or ["command"]
    for before, word in zip(["", *words], words, strict=False):
        module = before in ("-m", "--module") and re.fullmatch(r"[\w.]+", word)
        if module and not word.startswith(("torch.distributed.", "accelerate.", "deepspeed.")):
            return word
        if word.endswith((".py", ".sh")) and "=" not in word:
            return re.sub(r"[^\w.-]", "_", Path(word).stem)
    return re.sub(r"[^\w.-]", "_", os.path.basename(words[0]))
