"""Turns suites into tests, and gives them their session. It becomes a plugin at the first suite."""

from __future__ import annotations

import contextlib
import functools
import inspect
import json
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import pytest
import typer

from harness.cli import options
from harness.errors import UsageError, unknown
from harness.model.specs import Case, Stack
from harness.plan.cases import Choice, Function
from harness.plan.discovery import Collector, SuiteFile
from harness.plan.planner import Plan, chosen_stacks, files_of, needs_of
from harness.plan.request import Request
from harness.rank import collect
from harness.rank.declare import PROFILES, declaration_of

if TYPE_CHECKING:
    from harness.pytest_plugin.runner import Runner
    from harness.session import Session

_SUITES = pytest.StashKey["Suites"]()
_CASE = pytest.StashKey[Case]()


def tests_of(module: pytest.Module | pytest.Class, name: str, body: Callable[..., object]) -> Any:
    if not isinstance(module, pytest.Module):
        raise module.CollectError(
            f"{name} is a @suite, which ranks can't find in a class. Move it out."
        )
    config = module.config
    try:
        if _SUITES not in config.stash:
            config.stash[_SUITES] = Suites(config)
            config.pluginmanager.register(sys.modules[__name__])
        cases = config.stash[_SUITES].cases_of(module, name, body)
    except UsageError as error:
        raise module.CollectError(f"rankcheck: {error}") from None
    if not cases:
        return []

    # An ordinary parametrized test, with the body's marks and place, that waits for the ranks.
    @pytest.mark.parametrize("rankcheck_case", cases, ids=_point)
    @functools.wraps(body, updated=())
    def test(
        rankcheck_session: Runner, rankcheck_case: Case, request: pytest.FixtureRequest
    ) -> None:
        __tracebackhide__ = True
        rankcheck_session.check(rankcheck_case, request.node)

    test.__signature__ = inspect.signature(test, follow_wrapped=False)
    test.pytestmark += getattr(body, "pytestmark", [])
    items = module.ihook.pytest_pycollect_makeitem(collector=module, name=name, obj=test)
    for item in items:
        item.obj, item.stash[_CASE] = test, item.callspec.params["rankcheck_case"]
        item.add_marker("rankcheck")
        # pytest's -k takes no "=".
        item.extra_keyword_matches.update(_point(item.stash[_CASE]).replace("=", ":").split(","))
    return items


def _point(case: Case) -> str:
    return case.id[case.id.index("[") + 1 : -1]


@pytest.fixture(scope="session")
def rankcheck_session(request: pytest.FixtureRequest) -> Iterator[Runner]:
    """The cluster and the run directory that all @suite tests share."""
    items = request.session.items
    cases = {item.stash[_CASE].id: item.stash[_CASE] for item in items if _CASE in item.stash}
    try:
        runner = request.config.stash[_SUITES].begin(list(cases.values()))
    except UsageError as error:
        raise pytest.fail.Exception(f"rankcheck: {error}", pytrace=False) from None
    yield runner
    interrupted = request.session.exitstatus == pytest.ExitCode.INTERRUPTED
    runner.conclude(stopped=bool(request.session.shouldfail or interrupted))


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if _SUITES in config.stash and (runner := config.stash[_SUITES].runner):
        terminalreporter.write_sep("-", f"rankcheck report: {runner.path / 'report.html'}")


class _Imported(Collector):
    """Asks a function that pytest has imported already, which spares an interpreter."""

    def __init__(self, name: str, body: Callable[..., object]) -> None:
        self.declared = {}
        declared = declaration_of(body)
        assert declared is not None
        self._bodies = {name: (body, declared)}

    def _ask(self, file: Path, question: Any) -> Any:
        try:
            return json.loads(json.dumps(collect.answer(self._bodies, question)))
        except (TypeError, ValueError) as error:
            raise UsageError(str(error)) from None


class Suites:
    """What one pytest session's suites share."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        words = [*config.getini("rankcheck"), *shlex.split(config.getoption("rankcheck"))]
        self._request, self._out = _parsed(words, config.invocation_params.dir)
        self._matrix, self._stacks = chosen_stacks(self._request)
        self._owners: dict[str, Path] = {}
        self._exits = contextlib.ExitStack()
        config.add_cleanup(self._exits.close)
        self.runner: Runner | None = None

    def cases_of(self, module: pytest.Module, name: str, body: Callable[..., object]) -> list[Case]:
        # A suite may have been imported from another file, and ranks import the one that has it.
        path = Path(os.path.abspath(sys.modules[body.__module__].__file__ or module.path))
        own_name = name if path == module.path else body.__name__
        suite, collector = SuiteFile(path.stem, path, False), _Imported(own_name, body)
        collector.read([suite])
        # Case ids are one namespace, and tests in two files may have one name.
        if self._owners.setdefault(name, module.path) != module.path:
            name = f"{module.nodeid.removesuffix('.py').replace('/', '.')}.{name}"
        function, request = Function(suite, own_name, name, collector), self._request
        parameters = self._matrix.parameters | request.parameters
        choice = Choice(request.profile, request.expression, parameters, request.gpus_per_node)
        ranks = parameters.get("ranks") or function.declared.profiles[request.profile]["ranks"]
        # Collecting needs a cluster only where the counts follow its size.
        sized = request.gpus_per_node or any(count in ("node", "all") for count in ranks)
        nodes = self._session.cluster.present_nodes() if sized else []
        return function.cases(choice, [node.slots for node in nodes])

    def begin(self, cases: list[Case]) -> Runner:
        from harness.pytest_plugin.runner import Runner

        stacks = [self._importing_as_pytest(stack) for stack in self._stacks]
        sized = bool({"ranks", "nodes"} & {*self._request.parameters, *self._matrix.parameters})
        plan = Plan(cases, stacks, files_of(cases), needs_of(cases), self._matrix.policy, [], sized)
        request = replace(self._request, targets=list(map(str, plan.files)))
        # The run directory is taken by the time that a test is run again.
        again = re.sub(r"--out[= ]+\S+", "", self._config.getoption("rankcheck")).strip()
        self.runner = Runner(self._session, request, plan, [f"--rankcheck={again}"] * bool(again))
        return self.runner

    @functools.cached_property
    def _session(self) -> Session:
        from harness.session import Session

        # pytest keeps this attribute for plugins, which may need a directory before any fixture.
        out = self._out or self._config._tmp_path_factory.mktemp("rankcheck")  # type: ignore[attr-defined]
        if self._out and (worker := os.environ.get("PYTEST_XDIST_WORKER")):
            out = os.path.join(out, worker)
        session = self._exits.enter_context(Session(str(out)))
        session.connect(self._request.cluster)
        return session

    def _importing_as_pytest(self, stack: Stack) -> Stack:
        """With the project's folders that pytest has put on the path, after the stack's own."""
        roots = [self._config.rootpath, *self._config.getini("pythonpath")]
        own = [
            folder
            for folder in map(os.path.abspath, sys.path)
            if any(map(Path(folder).is_relative_to, roots))
            and not any(map(Path(folder).is_relative_to, (sys.prefix, sys.base_prefix)))
            and not folder.endswith("-packages")
        ]
        given = stack.env.get("PYTHONPATH", os.environ.get("PYTHONPATH", "")).split(os.pathsep)
        path = os.pathsep.join(dict.fromkeys(filter(None, given + own)))
        return replace(stack, env=stack.env | {"PYTHONPATH": path}) if own else stack


@options.with_options(
    suites=options.suite_options,
    placement=options.placement_options,
    patience=options.patience_options,
    cluster=options.cluster_options,
)
def _options(
    out: options.Out = None,
    seed: Annotated[int, typer.Option()] = 0,
    trace: Annotated[bool, typer.Option("--trace")] = False,
    strict: Annotated[bool, typer.Option("--strict")] = False,
    *,
    suites: dict[str, Any],
    placement: dict[str, Any],
    patience: dict[str, Any],
    cluster: Any,
) -> tuple[Request, str | None]:
    fields = options.merged(suites, placement, patience)
    return Request(seed=seed, trace=trace, strict=strict, cluster=cluster, **fields), out


def _parsed(words: list[str], directory: Path) -> tuple[Request, str | None]:
    """The request, and where its run goes."""
    app = typer.Typer(add_completion=False)
    app.command(add_help_option=False)(_options)
    try:
        request, out = typer.main.get_command(app).main(words, standalone_mode=False)
    except Exception as error:  # Typer doesn't export its usage errors.
        message = getattr(error, "format_message", error.__str__)()
        raise UsageError(f"can't use --rankcheck {shlex.join(words)!r}: {message}") from None
    if request.profile not in PROFILES:
        raise UsageError(unknown("profile", request.profile, PROFILES))
    if request.budget is not None:
        raise UsageError(
            "under pytest, --repeat takes a number: a test can't be launched again later."
        )
    return replace(request, directory=str(directory)), out and str(
        directory / Path(out).expanduser()
    )
