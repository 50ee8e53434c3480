"""What `exec` makes of its words, on fake nodes."""
# ruff: noqa: E501

import shlex

import pytest

import harness
from harness.node.command import filled_in, place_variables
from tests.support.fake_nodes import FakeCluster, raises


def ordered(line, **cluster):
    fake = FakeCluster(**cluster)
    finished = fake.rankcheck("exec", "--out", "run", *shlex.split(line))
    assert finished.status == 0, finished.output
    return fake.orders


@pytest.mark.parametrize(
    ("line", "case", "start", "words"),
    [
        ("train.py --ranks 9", "train[ranks=4]", "fresh", "--ranks 9"),
        ("-- train.py -- a", "train[ranks=4]", "fresh", "-- a"),
        ("--ranks 2 -m pkg.train -m", "pkg.train[ranks=2]", "fresh", "pkg.train -m"),
        ("--standalone --nproc_per_node=2 train.py", "train[ranks=2,nodes=1]", "fresh", ""),
        ("--nnodes 1:2 --nproc-per-node 3 train.py", "train[ranks=6,nodes=2]", "fresh", ""),
        ("--max-restarts 2 train.py a", "train[ranks=4]", "command", "torchrun --max-restarts=2 train.py a"),
        ("-- torchrun -m pkg.train", "pkg.train[nodes=1]", "command", "torchrun -m pkg.train"),
        ("-- torchrun --nnodes=2 train.py", "train[nodes=2]", "command", "torchrun --nnodes=2 train.py"),
        ("-- ds train.py --num_nodes 2", "train[nodes=1]", "command", "ds train.py --num_nodes 2"),
        ("-- python -m torch.distributed.run train.py", "train[nodes=1]", "command", "python -m torch.distributed.run train.py"),
        ("--nodes 2 -- sh run.sh", "run[nodes=2]", "command", "sh run.sh"),
        ("--ranks 2 sh run.sh", "run[ranks=2]", "command", "sh run.sh"),
    ],
)  # fmt: skip
def test_each_form_of_a_job_and_its_rerun(project, line, case, start, words):
    planned = ordered(line, hosts="ab")[0].case
    assert (planned.id, planned.start) == (case, start)
    assert " ".join([planned.program, *planned.arguments]).strip() == words
    rerun = harness.load("run").attempts[0].rerun
    (project / "run").rename("first")
    assert ordered(rerun.partition(" exec ")[2], hosts="ab")[0].case == planned


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("-- run.sh", "Write `-- sh run.sh`"),
        ("--launcher torchrun -- sh run.sh", "leave out --launcher"),
        ("--tee 3 -- sh run.sh", "belongs in the launch line"),
        ("-m pkg/train.py", "a module's name"),
        ("--nproc-per-node many train.py", "takes a number"),
        ("--nnodes 2 --nodes 2 train.py", "the same option"),
        ("--env NOT_SET_ANYWHERE train.py", "it is not set here"),
        ("--env =1 train.py", "NAME=VALUE"),
    ],
)
def test_a_bad_line_is_refused_with_its_fix(project, line, said):
    (project / "run.sh").touch()
    finished = FakeCluster().rankcheck("exec", *shlex.split(line))
    assert finished.status == 2
    assert said in finished.output


def test_env_reaches_every_stack_and_its_secrets_stay_out_of_the_run(project, monkeypatch):
    monkeypatch.setenv("MINE", "passed on")
    (project / "m.yaml").write_text("stacks:\n  a: {}\n  b: {env: {LEVEL: own}}\n")
    secret = "hf_0123456789abcdef"
    orders = ordered(f"--matrix m.yaml --env LEVEL=1 --env MINE --env HF_TOKEN={secret} train.py")
    given = {"MINE": "passed on", "HF_TOKEN": secret}
    assert [o.stack.env for o in orders] == [given | {"LEVEL": "1"}, given | {"LEVEL": "own"}]
    files = [file for file in (project / "run").rglob("*") if file.is_file()]
    assert [file for file in files if secret.encode() in file.read_bytes()] == []


def test_a_job_has_no_time_limit_unless_it_is_given_one(project):
    assert ordered("train.py")[0].timeout == float("inf")
    (project / "run").rename("first")
    assert ordered("--timeout 5 -- sh run.sh")[0].timeout == 5


def test_triage_repeats_a_launch_line_as_it_was_typed(project):
    fake = FakeCluster(raises)
    assert fake.rankcheck("exec", "--out", "run", "--", "sh", "run.sh", "a").status == 1
    finished = fake.rankcheck("triage", "run", "run[nodes=1]")
    assert "-- sh run.sh a" in finished.output
    assert {order.case.id for order in fake.orders} == {"run[nodes=1]"}


def test_each_node_is_told_its_place(project):
    _, second = sorted(ordered("--nodes 2 -- sh run.sh", hosts="ab"), key=lambda o: o.node_index)
    place = place_variables(second)
    assert (place["PET_NNODES"], place["PET_NODE_RANK"]) == ("2", "1")
    assert "PET_NPROC_PER_NODE" not in place
    words = ["--rank=$NODE_RANK", "${NNODES}", "$HOME", "echo $NODE_RANK", "a$$"]
    assert filled_in(words, place) == ["--rank=1", "2", *words[2:]]
