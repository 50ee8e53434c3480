"""`make mutants`: changes the code that decides verdicts, and lists the changes that no test sees.

mutmut runs on a copy under .mutants/, with only the tests that reach each mutated function. After
a change to tests alone, it repeats only what they reach. The groups, and the survivors
that are harmless, are in mutants.toml.
"""

import argparse
import ast
import json
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import tomllib

ROOT = Path(__file__).parents[1]
GROUPS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
# mutmut marks a changed string with XX. One with a space in it is wording, unless it is sought.
WORDING = re.compile(r"(?<!== .)XX.* .*XX(?!. (?:not )?in )")
STRICT = re.compile(r"strict=\w+")


class Exposed(ast.NodeTransformer):
    """mutmut passes over decorated functions: undecorate the wanted, and decorate the rest."""

    def __init__(self, skipped):
        self.skipped = skipped

    def visit_FunctionDef(self, node):
        if node.name in self.skipped:
            node.decorator_list.append(ast.parse("lambda f: f", mode="eval").body)
            return node
        decorator = " ".join(ast.unparse(item) for item in node.decorator_list).partition("(")[0]
        if decorator not in ("property", "cached_property", "cache", "lru_cache"):
            return node
        node.decorator_list = []
        # A cache stays off: it would hide the function from all but the first test to call it.
        again = f"{node.name} = {decorator}({node.name})" if "property" in decorator else ""
        return [node, *ast.parse(again).body]


def stage(folder, group):
    exposed = {
        module: ast.unparse(Exposed(skipped).visit(ast.parse((ROOT / module).read_text()))) + "\n"
        for module, skipped in group["modules"].items()
    }
    # mutmut keeps the result of an unchanged function, even if what it calls has changed.
    if any(not (folder / m).exists() or (folder / m).read_text() != t for m, t in exposed.items()):
        shutil.rmtree(folder, ignore_errors=True)
    for name in ("harness", "suites", "tests", "reproducers"):
        shutil.rmtree(folder / name, ignore_errors=True)
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for module, text in exposed.items():
        (folder / module).write_text(text)
    settings = {
        "source_paths": ["harness"],
        "only_mutate": list(group["modules"]),
        "also_copy": ["suites", "reproducers"],
        "pytest_add_cli_args_test_selection": ["-m", "not slow", *group["tests"]],
        "disable_mutation_types": ["string.lower", "string.upper"],
        "use_git_change_detection": False,
        # A mutant of the scheduler often waits for ever.
        "timeout_multiplier": 3,
        "timeout_constant": 10,
    }
    lines = [f"{key} = {json.dumps(value)}" for key, value in settings.items()]
    project = (ROOT / "pyproject.toml").read_text()
    (folder / "pyproject.toml").write_text("\n".join([project, "[tool.mutmut]", *lines, ""]))


def results(folder, group):
    """Each mutant's function and status, and a survivor's line before and after."""
    os.chdir(folder)  # mutmut reads its settings once, from here.
    from mutmut.mutation.diff_apply import get_diff_for_mutant
    from mutmut.stats import status_by_exit_code

    found = []
    for module in group["modules"]:
        codes = json.loads(Path(f"mutants/{module}.meta").read_text())["exit_code_by_key"]
        for name, code in codes.items():
            function = re.search(r"(?:ǁ|\.x_)([^ǁ.]+)__mutmut_\d+$", name)[1]
            status, lines = status_by_exit_code[code], []
            if status not in ("killed", "timeout", "segfault"):
                lines = get_diff_for_mutant(name, path=module).splitlines()[2:]
            old, new = (" ".join(x[1:].strip() for x in lines if x[:1] == sign) for sign in "-+")
            found.append((f"{Path(module).stem}.{function}", bool(lines), old, new))
    return found


def excuse(group, function, old, new):
    if WORDING.search(new):
        return "wording"
    if STRICT.sub("", old) == STRICT.sub("", new):
        return "harmless"  # zip's check of our own lists' lengths
    for entry in group.get("harmless", []):
        if entry["in"] == function and re.search(entry["change"], f"{old} => {new}"):
            return "harmless"
    return None


def run(name, workers):
    folder, group = ROOT / ".mutants" / name, GROUPS[name]
    stage(folder, group)
    with open(folder / "log", "w") as log:
        command = [sys.executable, "-m", "mutmut", "run", "--max-children", str(workers)]
        # Threads that torch or NumPy has started would not survive mutmut's fork.
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        if subprocess.run(command, cwd=folder, env=environment, stdout=log, stderr=log).returncode:
            sys.exit(f"mutmut failed on {name}: see {log.name}")
    with ProcessPoolExecutor(1) as process:
        found = process.submit(results, folder, group).result()
    counts = Counter()
    for function, alive, old, new in found:
        kind = (excuse(group, function, old, new) or "survived") if alive else "killed"
        counts[kind] += 1
        if kind == "survived":
            print(f"{function}\n  - {old}\n  + {new}")
    print(f"{name}: {len(found)} mutants,", ", ".join(f"{n} {kind}" for kind, n in counts.items()))
    return counts["survived"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"among {', '.join(GROUPS)}; by default all")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    options = parser.parse_args()
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"there is no group {unknown.pop()}; choose from {', '.join(GROUPS)}")
    sys.exit(int(sum(run(name, options.workers) for name in options.groups or GROUPS) > 0))
