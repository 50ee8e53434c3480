"""One ordinary run of a user's project, watched with strace, and the errors that stop one."""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

import harness
from harness.cli.app import exit_status
from tests.support.cli import REPOSITORY, leftovers, rankcheck

SUITE = """
import json, os
import torch
import torch.distributed as dist
from harness import suite

@suite(ranks=2, dtype=[torch.float32, torch.int64])
def total(rank, dtype):
    x = torch.ones(4, dtype=dtype)
    dist.all_reduce(x)
    assert x.dtype == dtype and x.tolist() == [2] * 4
    rank.measure("all_reduce", lambda: dist.all_reduce(x))
    rank.record("draw", torch.rand(1).item())
    print(json.dumps(dict(os.environ)))

@suite(ranks=4096)
def too_big(rank): ...

@suite(needs=["not_installed"])
def missing(rank): ...

@suite(needs=["torch.distributed.too_new"])
def too_new(rank): ...

@suite(needs=["broken"])
def unimportable(rank): ...

@suite(needs=["threaded"])
def unforkable(rank): ...

@suite()
def skips(rank):
    rank.skip("not today")
"""
SECRET = "correct-horse-battery"
# A network with a way out, which leads nowhere: Ray would use it if it were allowed to.
ISOLATED = (
    "ip link set lo up && ip link add way type veth peer name out && ip link set out up && "
    "ip addr add 192.0.2.1/24 dev way && ip link set way up && "
    'ip route add default via 192.0.2.2 && exec "$@"'
)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    directory = tmp_path_factory.mktemp("project")
    for folder in ("home", "site"):
        (directory / folder).mkdir()
    (directory / "mine.py").write_text(SUITE)
    (directory / "site/broken.py").write_text("import missing_dependency")
    (directory / "site/threaded.py").write_text(
        "import threading\nthreading.Thread(target=threading.Event().wait, daemon=True).start()"
    )
    stack = {"env": {"PYTHONPATH": str(directory / "site"), "MINE": "010", "MY_TOKEN": SECRET}}
    (directory / "matrix.yaml").write_text(json.dumps({"stacks": {"site": stack}}))
    prefix = [
        "unshare",
        "--net",
        "sh",
        "-c",
        ISOLATED,
        "sh",
        "strace",
        "-f",
        "--seccomp-bpf",
        "-qq",
    ]
    prefix += ["-e", "trace=connect,bind", "-e", "signal=none", "-o", str(directory / "calls")]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
        prefix = []
    arguments = "run", "mine.py", "--matrix", "matrix.yaml", "--out", "run"
    finished = rankcheck(
        *arguments, cwd=directory, prefix=prefix, env={"HOME": f"{directory}/home"}
    )
    assert finished.status == 1, finished.output
    assert leftovers(finished.mark) == []
    return directory, finished, harness.load(directory / "run")


def attempt_of(run, function):
    return next(attempt for attempt in run.attempts if attempt.case.startswith(f"{function}["))


@pytest.mark.slow
class TestOneRun:
    def test_what_ran_and_what_was_skipped(self, project):
        _, finished, run = project
        skipped = run.cases[run.cases.status == "skipped"]
        assert sorted(skipped.message)[1:] == [
            "not today",
            "not_installed is not installed",
            "this version has no torch.distributed.too_new",
        ]
        assert re.match(r"needs 4096 ranks; the cluster has 1 node x \d+", min(skipped.message))
        assert run.verdict["counts"] == {"passed": 3, "failed": 1, "skipped": 4, "incomplete": 0}
        assert finished.output.splitlines()[-1].startswith("FAILED: 3 passed, 1 failed, 4 skipped")

    def test_a_broken_library_fails_only_the_case_that_needs_it(self, project):
        broken = attempt_of(project[2], "unimportable")
        assert (broken.status, broken.phase) == ("failed", "import")
        assert "missing_dependency" in broken.message

    def test_an_import_that_is_unsafe_to_fork_gets_fresh_interpreters(self, project):
        starts = [attempt_of(project[2], name).start for name in ("total", "unforkable")]
        assert starts == ["fork", "fresh"]

    def test_side_by_side_timings_are_marked(self, project):
        timings = project[2].metrics.query("name == 'all_reduce'")
        assert len(timings) == 4
        assert (timings.value > 0).all()
        assert not timings.exclusive.any()

    def test_forked_ranks_do_not_share_a_random_state(self, project):
        assert project[2].metrics.query("name == 'draw'").value.nunique() == 4

    def test_a_rank_gets_torchruns_variables_and_the_stacks(self, project):
        directory, _, run = project
        log = (run.path / attempt_of(run, "total").rank_results[1].log).read_text()
        variables = json.loads(next(line for line in log.splitlines() if line.startswith("{")))
        expected = {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
        expected |= {"GROUP_RANK": "0", "MINE": "010", "HOME": f"{directory}/home"}
        expected["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", "1")
        assert expected.items() <= variables.items()
        assert [name for name in variables if name.startswith("NCCL_")] == ["NCCL_DEBUG_FILE"]
        assert variables["RAY_AUTH_TOKEN"] == "<redacted>"
        assert run.stacks.added[0]["GLOO_SOCKET_IFNAME"] == "lo"

    def test_no_secret_is_saved(self, project):
        files = [path for path in project[2].path.rglob("*") if path.is_file()]
        assert len(files) > 10
        assert [path for path in files if SECRET.encode() in path.read_bytes()] == []

    def test_nothing_is_written_into_the_users_home(self, project):
        assert list((project[0] / "home").iterdir()) == []

    def test_every_socket_is_on_loopback(self, project):
        calls = Path(project[0] / "calls")
        if not calls.exists() or not calls.stat().st_size:
            pytest.skip("needs strace and the right to make a network namespace")
        addresses = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', calls.read_text()))
        assert "127.0.0.1" in addresses
        assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}

    def test_an_out_that_holds_a_run_is_left_alone(self, project):
        directory, _, run = project
        before = (run.path / "cases.jsonl").read_bytes()
        finished = rankcheck("run", "mine.py", "--out", "run", cwd=directory)
        assert finished.status == 2
        assert "already holds a run" in finished.output
        assert (run.path / "cases.jsonl").read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "zeor"], "Did you mean 'zero'?"),
        (["run", "-p", "stage"], "Write -p NAME=V1,V2"),
        (["run", "--ranks", "two"], "ranks must be a whole number"),
        (["exec", "trian.py"], "Did you mean 'train.py'?"),
        (["exec", "--launcher", "torchrn", "train.py"], "Did you mean 'torchrun'?"),
        (["exec", "--backend", "glo", "train.py"], "Did you mean 'gloo'?"),
        (["exec", "--address", "127.0.0.1:1", "train.py"], "can't reach a Ray cluster"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(
    tmp_path, monkeypatch, capfd, arguments, message
):
    (tmp_path / "train.py").touch()
    monkeypatch.chdir(tmp_path)
    assert exit_status(arguments) == 2
    (line,) = "".join(capfd.readouterr()).splitlines()
    assert message in line
    assert not (tmp_path / "reports").exists()


@pytest.mark.slow
def test_a_program_that_imported_ray_first_can_start_two_private_ones():
    program = """
import ray
from harness.cluster.embedded import embedded_ray

for _ in range(2):
    with embedded_ray():
        print(ray.nodes()[0]["NodeManagerAddress"], ray.get(ray.remote(lambda: "works").remote()))
"""
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=REPOSITORY, text=True)
    assert printed.splitlines() == ["127.0.0.1 works"] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("needs", "body"), [("accelerate", "import os; os.abort()"), ((), "import accelerate; 1 / 0")]
)
def test_a_fresh_rank_that_fails_has_named_the_libraries_it_imported(tmp_path, needs, body):
    (tmp_path / "mine.py").write_text(
        "from harness import suite\n"
        f"@suite(ranks=1, needs={needs!r})\n"
        "@suite.options(start='fresh')\n"
        f"def fails(rank): {body}\n"
    )
    assert rankcheck("run", "mine.py", "--out", "run", cwd=tmp_path).status == 1
    assert harness.load(tmp_path / "run").stacks["accelerate"].item() == version("accelerate")
