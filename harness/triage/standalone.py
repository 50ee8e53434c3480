"""Copies a suite's function, with all that it uses of this package, into one plain script."""

from __future__ import annotations

import ast
import copy
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from importlib.util import decode_source
from pathlib import Path
from typing import NamedTuple

from harness.paths import PACKAGE, builtin_suites

_RUNNER = "harness.rank.alone"
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


Import = ast.Import | ast.ImportFrom


class Symbol(NamedTuple):
    """A name at the top of a module or, with no name, the module."""

    module: Module
    name: str | None = None


@dataclass(eq=False)
class Module:
    name: str
    path: Path
    source: str
    tree: ast.Module
    definitions: dict[str, list[ast.stmt]] = field(default_factory=dict)
    effects: list[ast.stmt] = field(default_factory=list)  # that run for what they do
    #: What imports of copied modules bind, wherever they stand: the module, and a name in it.
    borrowed: dict[str, tuple[str, str | None]] = field(default_factory=dict)
    libraries: dict[str, list[Import]] = field(default_factory=dict)  # by the one name each binds
    #: Text to replace: a node, and its new text or the symbol whose name goes there.
    edits: dict[ast.AST, str | Symbol] = field(default_factory=dict)
    kept: set[ast.stmt] = field(default_factory=set)


def standalone(file: Path, function: str, heading: str, call: str) -> str:
    """`call` is what follows the function among the arguments of `run_alone`."""
    copier = _Copier(file)
    run, body = Symbol(copier.module(_RUNNER), "run_alone"), Symbol(copier.suite, function)
    if function not in copier.suite.definitions:
        raise KeyError(function)
    copier.keep(run)
    copier.keep(body)
    names = copier.names()
    imports = {line for symbol, name in names.items() for line in _import_lines(symbol, name)}
    top = [*(f"# {line}".rstrip() for line in heading.splitlines()), ""]
    top += ["from __future__ import annotations", ""]
    top += sorted(imports, key=lambda line: (line.startswith("from"), line))
    parts = [_text(m, s, names) for m in copier.order for s in m.tree.body if s in m.kept]
    end = f'if __name__ == "__main__":\n    {names[run]}({names[body]}, {call})'
    return "\n\n\n".join(["\n".join(top), *parts, end]) + "\n"


class _Copier:
    """Follows names from definition to definition, and keeps those that it reaches."""

    def __init__(self, suite: Path) -> None:
        self._suite = suite
        self._modules: dict[str, Module] = {}
        self._symbols: dict[Symbol, None] = {}
        self._respelt: set[Symbol] = set()
        self.order: list[Module] = []  # each after those that it imports
        self.suite = self._read(re.sub(r"\W|^(?=\d)", "_", suite.stem), suite)

    def module(self, name: str) -> Module:
        if name not in self._modules:
            path = self._path_of(name)
            assert path is not None
            self._modules[name] = self._read(name, path)
        return self._modules[name]

    def _path_of(self, name: str) -> Path | None:
        """None for a library, which the script imports as the suite does."""
        root = PACKAGE.parent if name.partition(".")[0] == "harness" else self._suite.parent
        stem = name.replace(".", "/")
        files = [root / f"{stem}.py", root / stem / "__init__.py"]
        # A suite may be called after its library.
        found = (file for file in files if file.is_file() and file != self._suite)
        return next(found, None) if name and root != builtin_suites() else None

    def _read(self, name: str, path: Path) -> Module:
        source = decode_source(path.read_bytes())
        tree, imports = _parsed(source)
        module = Module(name, path, source, tree)
        for node in imports:
            self._read_import(module, node)
        for statement in module.tree.body:
            if isinstance(statement, Import) or _is_inert(statement):
                continue
            if not _bound_by(statement) or _registers(module, statement):
                module.effects.append(statement)
            for bound in _bound_by(statement):
                module.definitions.setdefault(bound, []).append(statement)
        return module

    def _read_import(self, module: Module, node: Import) -> None:
        others = []
        for alias in node.names:
            bound = _name_of(alias)
            single: Import
            if isinstance(node, ast.Import):
                origin, name = alias.name if alias.asname else bound, None
                single = ast.Import([alias])
            else:
                origin, name = node.module or "", alias.name
                single = ast.ImportFrom(node.module, [alias], node.level)
            if self._path_of(origin):
                module.borrowed[bound] = origin, name
                continue
            others.append(ast.unparse(single))
            if node in module.tree.body:
                module.libraries.setdefault(bound, []).append(single)
        if len(others) < len(node.names):
            module.edits[node] = "; ".join(others) or "pass"

    def _resolved(self, module: Module, name: str) -> Symbol | None:
        if name in module.definitions or name in module.libraries:
            return Symbol(module, name)
        if name not in module.borrowed:
            return None
        origin, inner = module.borrowed[name]
        source = self.module(origin)
        return Symbol(source) if inner is None else self._member(source, inner, source is module)

    def _member(self, package: Module, name: str, only_modules: bool = False) -> Symbol | None:
        if found := not only_modules and self._resolved(package, name):
            return found
        inner = f"{package.name}.{name}"
        return Symbol(self.module(inner)) if self._path_of(inner) else None

    def keep(self, symbol: Symbol) -> None:
        module, name = symbol
        if symbol in self._symbols or name is None:
            return
        self._symbols[symbol] = None
        if name not in module.definitions:
            return
        self._place(module, set())
        for statement in (*module.definitions[name], *module.effects):
            if statement not in module.kept:
                module.kept.add(statement)
                self._follow(module, statement, set())
                for bound in _bound_by(statement):
                    self.keep(Symbol(module, bound))

    def _place(self, module: Module, importers: set[Module]) -> None:
        if module in self.order or module in importers:
            return
        imports = (node for node in module.tree.body if isinstance(node, Import))
        for alias in (alias for node in imports for alias in node.names):
            if used := self._resolved(module, _name_of(alias)):
                self._place(used.module, importers | {module})
        self.order.append(module)

    def _follow(self, module: Module, node: ast.AST, local: set[str]) -> None:
        if (symbol := self._named(module, node, local)) and symbol.name:
            module.edits[node] = symbol
            if not isinstance(node, ast.Name) or node.id != symbol.name:
                self._respelt.add(symbol)
            self.keep(symbol)
            return
        inner = local | _locals_of(node) if isinstance(node, _FUNCTIONS) else local
        outside = [getattr(node, "args", None), *getattr(node, "decorator_list", ())]
        for child in _evaluated(node):
            self._follow(module, child, local if child in outside else inner)

    def _named(self, module: Module, node: ast.AST, local: set[str]) -> Symbol | None:
        if isinstance(node, ast.Name):
            return None if node.id in local else self._resolved(module, node.id)
        if isinstance(node, ast.Attribute):
            owner = self._named(module, node.value, local)
            if owner and owner.name is None:
                return self._member(owner.module, node.attr)
        return None

    def names(self) -> dict[Symbol, str]:
        """A symbol keeps its name unless that could mean something else in the script."""
        meanings = defaultdict(set)
        for symbol in self._symbols:
            meanings[symbol.name].add(_meaning(symbol))
        names = {}
        for symbol in self._symbols:
            unclear = len(meanings[symbol.name]) > 1 or symbol in self._respelt
            renamed = unclear and _meaning(symbol) != symbol.name
            names[symbol] = f"{symbol.module.name.rpartition('.')[2]}_" * renamed + str(symbol.name)
        return names


@lru_cache
def _parsed(source: str) -> tuple[ast.Module, list[Import]]:
    """Scripts share most of their modules, so the tree is never changed."""
    tree = ast.parse(source)
    return tree, [node for node in ast.walk(tree) if isinstance(node, Import)]


def _meaning(symbol: Symbol) -> object:
    """The same for imports of the same thing. For `import a.b`, which can't be renamed, it is a."""
    module, name = symbol
    if name in module.definitions:
        return symbol
    first = module.libraries[str(name)][0]
    plain = isinstance(first, ast.Import) and not first.names[0].asname
    return name if plain else ast.unparse(first)


def _import_lines(symbol: Symbol, name: str) -> Iterator[str]:
    for node in symbol.module.libraries.get(str(symbol.name), ()):
        if name != symbol.name:
            node = copy.copy(node)
            node.names = [ast.alias(node.names[0].name, name)]
        yield ast.unparse(node)


def _name_of(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _registers(module: Module, statement: ast.stmt) -> bool:
    """Whether a decorator from the same file may put it in a table."""
    decorators = getattr(statement, "decorator_list", [])
    names = (n.id for d in decorators for n in ast.walk(d) if isinstance(n, ast.Name))
    own = (module.definitions.get(name, [None])[0] for name in names)
    return not _declarations(statement) and any(isinstance(d, _DEFINITIONS) for d in own)


def _is_inert(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.If):
        return any(word in ast.unparse(statement.test) for word in ("TYPE_CHECKING", "__name__"))
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _bound_by(statement: ast.stmt) -> list[str]:
    if isinstance(statement, _DEFINITIONS):
        return [statement.name]
    if not isinstance(statement, (ast.Assign, ast.AnnAssign, ast.AugAssign)):
        return []
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    nodes = (node for target in targets for node in ast.walk(target))
    return [n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]


def _locals_of(function: ast.AST) -> set[str]:
    names: set[str] = set()
    shared: set[str] = set()
    nodes = list(ast.iter_child_nodes(function))
    for node in nodes:
        if isinstance(node, ast.arg):
            names.add(node.arg)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.Global):
            shared.update(node.names)
        if isinstance(node, _DEFINITIONS):
            names.add(node.name)
        elif not isinstance(node, ast.Lambda):
            nodes += ast.iter_child_nodes(node)
    return names - shared


def _declarations(node: ast.AST) -> list[ast.expr]:
    decorators: Sequence[ast.expr] = getattr(node, "decorator_list", [])
    callees = (ast.unparse(getattr(d, "func", d)).split(".") for d in decorators)
    return [d for d, callee in zip(decorators, callees, strict=True) if "suite" in callee]


def _evaluated(node: ast.AST) -> Iterator[ast.AST]:
    """Its parts, apart from annotations, which never run, and @suite, which is left out."""
    idle = [getattr(node, "annotation", None), getattr(node, "returns", None), *_declarations(node)]
    return (child for child in ast.iter_child_nodes(node) if child not in idle)


def _text(module: Module, statement: ast.stmt, names: dict[Symbol, str]) -> str:
    """The statement as it was written, with its comments, but for the edits."""
    lines = [line.encode() for line in module.source.split("\n")]
    nodes = (node for node in ast.walk(statement) if isinstance(node, (ast.expr, ast.stmt)))
    edited = (node for node in nodes if node in module.edits)
    for node in sorted(edited, key=lambda node: (node.lineno, node.col_offset), reverse=True):
        assert node.end_lineno is not None
        edit, first, last = module.edits[node], node.lineno - 1, node.end_lineno - 1
        new = (names[edit] if isinstance(edit, Symbol) else edit).encode()
        joined = lines[first][: node.col_offset] + new + lines[last][node.end_col_offset :]
        lines[first : last + 1] = [joined, *[b""] * (last - first)]
    text = b"\n".join(lines[statement.lineno - 1 : statement.end_lineno]).decode()
    if not isinstance(statement, _DEFINITIONS):
        return text
    keyword, _, rest = text.partition(f" {statement.name}")
    kept = (d for d in statement.decorator_list if d not in _declarations(statement))
    decorators = [b"\n".join(lines[d.lineno - 1 : d.end_lineno]).decode() for d in kept]
    return "\n".join([*decorators, f"{keyword} {names[Symbol(module, statement.name)]}{rest}"])
