"""Real processes under a shell, which keeps their exit statuses to itself. None needs torch."""

import json
import os
import subprocess
import sys

import pytest

from harness.node.command import attaching
from harness.node.found import Found
from harness.node.output import Follower
from harness.rank.capped_log import CappedLog

pytestmark = pytest.mark.slow


def ranks_of(tmp_path, *lines, env=None):
    """Each line is a rank's number and its code, and they run in turn."""
    found = Found(tmp_path, tmp_path / "log")
    spec = {"function": None, "agent": os.getpid(), "hooks": {}}
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    script = "".join(f"RANK={n} LOCAL_RANK={n} {sys.executable} -c '{code}'\n" for n, code in lines)
    environment = os.environ | (env or {})
    environment |= attaching(tmp_path, environment)
    ran = subprocess.run(["sh", "-c", script], env=environment, capture_output=True, text=True)
    return [rank.evidence() for rank in found.judged({"pid": 1, "exit_code": 0})], ran


def test_every_way_to_end_is_seen_and_the_output_goes_on(tmp_path):
    ranks, ran = ranks_of(
        tmp_path,
        (0, 'print("out"); import sys; print("err", file=sys.stderr)'),
        (1, "raise SystemExit(3)"),
        (2, "import os; os._exit(4)"),
        (3, "import ctypes; ctypes.string_at(0)"),
        (4, "import os; os.kill(os.getpid(), 9)"),
        (5, "{}[0]"),
    )
    assert [rank.exit_code for rank in ranks] == [0, 3, 4, -11, -9, 1]
    assert ranks[5].error.type == "KeyError"
    assert (ran.stdout, ran.stderr[:4]) == ("out\n", "err\n")


def test_a_probe_that_failed_before_the_real_rank_is_no_rank(tmp_path):
    ranks, _ = ranks_of(tmp_path, (0, "import apex"), (0, "pass"))
    assert [(rank.exit_code, rank.error) for rank in ranks] == [(0, None)]


def test_the_site_keeps_its_own_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('theirs')")
    ranks, ran = ranks_of(tmp_path, (0, "pass"), env={"PYTHONPATH": str(tmp_path)})
    assert (len(ranks), ran.stdout) == (1, "theirs\n")


def test_a_follower_gives_whole_lines_once(tmp_path):
    log, follower = CappedLog(tmp_path / "log"), Follower(tmp_path / "log")
    log.write(b"one\ntw")
    assert follower.read() == "one\n"
    for _ in range(60):
        log.write(b"o\n" * 20_000)
        assert follower.read().endswith("o\n" * 20_000)
    log.write(b"last")
    assert (follower.read(), follower.read(last=True), follower.read()) == ("", "last\n", "")
