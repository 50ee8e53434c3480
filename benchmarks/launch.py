"""What one more case costs at 2 ranks on CPU, beside torchrun and torch's two test classes.

Each figure is the wall time that a command with more cases takes over one with few, for each extra
case, so it holds the driver's work and the report too. Cases run one at a time. The commands take
turns, and each figure is the median of the rounds:  python benchmarks/launch.py [ROUNDS]
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from _common import rankcheck, show

from harness.paths import builtin_suites

FILES = {
    "mine.py": """
import runpy
import torch, torch.distributed as dist
from harness import suite
from harness.paths import builtin_suites

@suite(ranks=2, n=range(1000))
def trivial(rank, n):
    dist.all_reduce(torch.ones(4))

@suite(ranks=2, n=range(1000), needs="deepspeed")
def zero(rank, n):
    runpy.run_path(builtin_suites() / "zero.py")["zero"](rank, stage=n % 4, precision="fp32")
""",
    "script.py": """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(4))
dist.destroy_process_group()
""",
    "zero_script.py": f"""
import pathlib, runpy, tempfile
import torch, torch.distributed as dist
from harness.rank.context import Rank
from harness.rank.journal import Journal

dist.init_process_group("gloo")
rank = Rank(Journal(pathlib.Path(tempfile.mkdtemp(dir="."))), torch.device("cpu"))
runpy.run_path({str(builtin_suites() / "zero.py")!r})["zero"](rank, stage=2, precision="fp32")
dist.barrier()
dist.destroy_process_group()
""",
    "classes.py": """
import os, unittest
import torch, torch.distributed as dist
from torch.testing._internal.common_distributed import MultiProcContinuousTest, MultiProcessTestCase

class Fresh(MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def body(self):
        store = dist.FileStore(self.file_name, 2)
        dist.init_process_group("gloo", store=store, rank=self.rank, world_size=2)
        dist.all_reduce(torch.ones(4))
        dist.destroy_process_group()

class Continuous(MultiProcContinuousTest):
    world_size = 2

    @classmethod
    def backend_str(cls):
        return "gloo"

    def body(self):
        dist.all_reduce(torch.ones(4))

for kind in (Fresh, Continuous):
    for n in range(int(os.environ["CASES"])):
        setattr(kind, f"test_{n}", kind.body)
if __name__ == "__main__":
    unittest.main()
""",
}
LOCAL = {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo", "RES_OPTIONS": "attempts:0"}


def python(directory: Path, *arguments: str, cases: int = 0) -> float:
    variables = os.environ | LOCAL | {"CASES": str(cases), "OMP_NUM_THREADS": "1"}
    started = time.perf_counter()
    command = [sys.executable, *arguments]
    subprocess.run(command, cwd=directory, env=variables, check=True, capture_output=True)
    return time.perf_counter() - started


def torchrun(directory: Path, script: str) -> float:
    options = "--standalone", "--nproc-per-node=2", "--local-addr=127.0.0.1"
    return python(directory, "-m", "torch.distributed.run", *options, script)


def ours(directory: Path, command: str, *arguments: object) -> float:
    run, seconds = rankcheck(directory, command, *arguments, name=f"run-{time.time_ns()}")
    assert {attempt.status for attempt in run.attempts} == {"passed"}, run.verdict
    return seconds


def one_round(directory: Path) -> dict[str, float]:
    def suite(function: str, option: str):
        return lambda cases: ours(
            directory,
            *("run", "mine.py", "-k", function, "--exclusive", option),
            *("-p", f"n={','.join(map(str, range(cases)))}"),
        )

    def test_class(name: str):
        return lambda cases: python(directory, "classes.py", name, cases=cases)

    def one_more(seconds_for, extra: int) -> float:
        return (seconds_for(2 + extra) - seconds_for(2)) / extra

    return {
        "torchrun": torchrun(directory, "script.py"),
        "exec": ours(directory, "exec", "--ranks", 2, "script.py"),
        "reuse": one_more(suite("trivial", "--reuse"), 998),
        "isolate": one_more(suite("trivial", "--isolate"), 40),
        "MultiProcessTestCase": one_more(test_class("Fresh"), 3),
        "MultiProcContinuousTest": one_more(test_class("Continuous"), 998),
        "torchrun, ZeRO": torchrun(directory, "zero_script.py"),
        "ZeRO": one_more(suite("zero", "--reuse"), 60),
    }


def main() -> None:
    rounds = defaultdict(list)
    with tempfile.TemporaryDirectory() as name:
        for file, text in FILES.items():
            Path(name, file).write_text(text)
        for _ in range(int(sys.argv[1]) if sys.argv[1:] else 3):
            for what, seconds in one_round(Path(name)).items():
                rounds[what].append(seconds)
    cost = {what: statistics.median(seconds) for what, seconds in rounds.items()}
    for what in ("torchrun", "MultiProcessTestCase", "MultiProcContinuousTest", "torchrun, ZeRO"):
        print(f"one more case under {what}: {cost[what]:.3g} s")
    for what, key, theirs, share in [
        ("trivial case with reuse", "reuse", "torchrun", 200),
        ("trivial case in new ranks", "isolate", "torchrun", 12),
        ("ZeRO case with reuse", "ZeRO", "torchrun, ZeRO", 30),
    ]:
        figure = f"{cost[key]:.3g} s, 1/{cost[theirs] / cost[key]:.0f} of torchrun"
        show(f"one more {what}", figure, f"1/{share}", cost[key] * share <= cost[theirs])
    added = cost["exec"] - cost["torchrun"]
    show("what exec adds to torchrun", f"{added:.2f} s", "1 s", added <= 1)


if __name__ == "__main__":
    main()
