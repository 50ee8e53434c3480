"""Error rates of `history` and of `--repeat auto`, and how long a year of runs takes to open.

python benchmarks/history.py [rates] [machines] [peeking] [year]    # default: all four
"""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from _common import show

from harness.comparison.history.digest import digest_of
from harness.model.records import Metric, RankResult

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.made_up_histories import write_night
from tests.support.made_up_runs import attempt
from tests.support.simulated_histories import MACHINES, normal, shifts_in
from tests.support.simulated_launches import verdicts_with_peeking

CASES, NIGHTS, NOISE = 100, 60, 0.03
YEAR, YEAR_CASES = 365, 1000
PHASES = {"step": 1, "forward": 0.2, "backward": 0.5, "optimizer": 0.3}


def simulated(machine, histories: int) -> dict[str, float]:
    """The share of histories in which each thing happened. Only the first case ever changes."""
    generator = np.random.default_rng(2026)
    nights = np.arange(NIGHTS)

    def found(change):
        logs = machine(generator, (CASES, NIGHTS), NOISE)
        logs[0] += change
        return shifts_in(logs)

    def step(since):
        shifts = found((nights >= since) * math.log(1.1))[0]
        return any(shift.size > 0 and abs(shift.start - since) <= 1 for shift in shifts)

    def creep(length):
        shifts = found((nights - (NIGHTS - 1 - length)).clip(0) * math.log(1.01))[0]
        return any(shift.size > 0 for shift in shifts)

    trials = {
        "false alarm": lambda: any(found(0)),
        "step": lambda: step(NIGHTS - 6),
        "step, five runs in all": lambda: step(NIGHTS - 5),
        "creep": lambda: creep(20),
    }
    return {name: np.mean([trial() for _ in range(histories)]) for name, trial in trials.items()}


def rates(histories: int = 400) -> None:
    print(f"{histories} histories for each figure: {CASES} cases, {NIGHTS} nights, 3% normal noise")
    shares = simulated(normal, histories)
    alarms, step, sooner, creep = shares.values()
    show("histories with a false alarm", f"{alarms:.1%}", "at most 5%", alarms <= 0.05)
    show("a 10% step placed within a night, five nights later", f"{step:.1%}", "95%", step >= 0.95)
    print(f"the same, four nights later: {sooner:.1%}")
    show("a creep of 1% a night found after 20 nights", f"{creep:.1%}", "95%", creep >= 0.95)


def machines(histories: int = 100) -> None:
    print(f"{histories} histories for each figure, on less kind machines")
    for machine in MACHINES[1:]:
        shares = simulated(machine, histories)
        figures = "; ".join(f"{name} {share:.0%}" for name, share in shares.items())
        print(f"{machine.__name__}: {figures}", flush=True)


def peeking(runs: int = 200) -> None:
    generator = np.random.default_rng(2026)
    for noise, cases in ((NOISE, CASES), (0.1, 20), (0.5, 1)):
        results = [verdicts_with_peeking(generator, noise=noise, cases=cases) for _ in range(runs)]
        alarms = np.mean([bool({"slower", "faster"} & {*verdicts}) for verdicts, _ in results])
        rounds = np.median([rounds for _, rounds in results])
        what = f"--repeat auto, {cases} cases, {noise:.0%} noise: runs with a false alarm"
        show(what, f"{alarms:.1%} of {runs}, median {rounds:g} rounds", "under 5%", alarms < 0.05)
    slowed = [verdicts_with_peeking(generator, slowdown=0.1) for _ in range(runs)]
    power = np.mean([verdicts[0] == "slower" for verdicts, _ in slowed])
    rounds = np.median([rounds[0] for _, rounds in slowed])
    print(f"--repeat auto finds a 10% slowdown in {power:.1%} of runs, median {rounds:g} rounds")


def write_year(folder: Path) -> None:
    """Each case has the metrics and the 10 kB of a ZeRO case on four ranks. 20 turn slower."""
    metrics = [Metric(0, name, "s", f"@{name}@", [0.06304678099991179] * 3) for name in PHASES]
    metrics += [Metric(0, name, "s", 0.1785459100000253) for name in ("init", "first_collective")]
    metrics += [Metric(0, f"number_{n}_error", "", 5.715465615954875e-07) for n in range(5)]
    metrics += [Metric(0, "peak_memory", "bytes", 366419968.0)]
    metrics += [Metric(0, unit, unit, 1621.3448358744124) for unit in ("tokens/s", "TFLOP/s")]
    timeline = [("backward", 1.801)] * 30
    rows = [attempt(f"zero[ranks=4,index={n}]", "current") for n in range(YEAR_CASES)]
    row = replace(
        attempt("@case@", "current", start="reuse", exclusive=False, comparable=False),
        metrics=[replace(metric, rank=rank) for rank in range(4) for metric in metrics],
        rank_results=[RankResult(n, "a", log="x" * 80, timeline=timeline) for n in range(4)],
    )
    line = json.dumps(row, default=vars, separators=(",", ":")) + "\n"
    generator = np.random.default_rng(2026)
    times = np.exp(normal(generator, (YEAR, YEAR_CASES, len(PHASES)), NOISE)) * [*PHASES.values()]
    for case in range(20):
        times[17 * (case + 1) :, case] *= 1.2
    for night in range(YEAR):
        packages = {f"package-{n}": f"1.{(night + n) // 60}" for n in range(150)}
        run = write_night(folder, night, rows, node={"packages": packages})
        with open(run / "cases.jsonl", "w") as journal:
            for case, values in zip(rows, times[night].tolist(), strict=True):
                text = line.replace("@case@", case.case)
                for name, value in zip(PHASES, values, strict=True):
                    text = text.replace(f'"@{name}@"', repr(value))
                journal.write(text)


def year() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_year(Path(folder))
        size = sum(path.stat().st_size for path in Path(folder).glob("*/cases.jsonl"))
        print(f"{YEAR} runs of {YEAR_CASES:,} cases, {size / 1e9:.1f} GB")
        started = time.process_time()
        for run in Path(folder).iterdir():
            digest_of(run)
        each = (time.process_time() - started) / YEAR
        print(f"the summary that a run leaves as it ends takes {each:.2f} s")
        command = [sys.executable, "-m", "harness", "history", folder, "--json"]
        before, started = sum(os.times()[2:4]), time.perf_counter()
        changes = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)["changes"]
        seconds, busy = time.perf_counter() - started, sum(os.times()[2:4]) - before
    figure = f"{seconds:.1f} s ({busy:.1f} s of CPU), {len(changes)} changes for 80 planted"
    show("history reads and judges them, and writes its page", figure, "under 10 s", seconds < 10)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (rates, machines, peeking, year)}
    for name in sys.argv[1:] or parts:
        parts[name]()
