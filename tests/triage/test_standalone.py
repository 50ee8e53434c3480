"""Scripts that show a case without rankcheck."""

import builtins
import re
import symtable

import pytest

from harness.paths import builtin_suites
from harness.redact import Redactor
from harness.triage.standalone import standalone

FUNCTIONS = [
    (path, name)
    for path in sorted(builtin_suites().glob("*.py"))
    for name in re.findall(r"^@suite\b.*?^def (\w+)", path.read_text(), re.M | re.S)
]

HELPER = """
from math import floor
scale = 3
TABLE = {}
def register(function):
    TABLE[function.__name__] = function
    return function
@register
def doubled(x):
    return 2 * x
def grow(x):
    return floor(scale * x)  # «kept»
def unused(): ...
"""

SUITE = """
import helper
from harness import suite
from helper import TABLE, grow as larger

scale = 10
def floor(x):
    return -x

@suite(
    n=[1],
)
def case(rank, n):
    from helper import grow
    def inner(scale=scale):
        return "é", scale + helper.scale
    return inner(), larger(n), grow(0.5), floor(n), TABLE["doubled"](n), (lambda scale: scale)(7)
"""


def undefined(table, defined):
    used = {s.get_name() for s in table.get_symbols() if s.is_global() and s.is_referenced()}
    return (used - defined).union(*(undefined(child, defined) for child in table.get_children()))


@pytest.mark.parametrize("path", dict(FUNCTIONS), ids=lambda path: path.stem)
def test_every_built_in_function_makes_a_whole_script(path):
    for name in (name for own, name in FUNCTIONS if own == path):
        script = standalone(path, name, "", "{}")
        assert not re.search(r"^\s*(from|import) harness|^@suite", script, re.M)
        table = symtable.symtable(script, name, "exec")
        bound = {s.get_name() for s in table.get_symbols() if s.is_assigned() or s.is_imported()}
        assert undefined(table, bound | vars(builtins).keys() | {"__file__"}) == set()
    assert Redactor().text(script) == script


def test_names_that_collide_keep_their_meanings(tmp_path):
    (tmp_path / "helper.py").write_text(HELPER, "utf-8")
    (tmp_path / "mine.py").write_bytes(("\ufeff" + SUITE.replace("\n", "\r\n")).encode())
    script = standalone(tmp_path / "mine.py", "case", "one\nimport this", "{}")
    assert script.startswith("# one\n# import this\n")
    assert "# «kept»" in script and "unused" not in script and "import helper" not in script
    exec(script, namespace := {"__name__": "script"})
    assert namespace["case"](None, 2) == (("é", 13), 6, 1, -2, 4, 7)
