"""Evidence for every branch of live diagnosis. verdicts.txt has the verdict on each."""
# ruff: noqa: E501

from dataclasses import replace

from harness.model.causes import Cause
from harness.model.evidence import (
    CALLS,
    CaseEvidence,
    Group,
    LauncherEvidence,
    NodeReport,
    Obstacle,
    Operation,
    Raised,
    Ran,
    RankEvidence,
    RankReport,
    Readiness,
    Stopped,
    Unready,
)

GROUPS = [Group("0", (0, 1, 2), "world"), Group("tp", (1, 2), "tp"), Group("pp", (0, 1), "pp")]
GROUPS += [Group("self", (0,)), Group("dp", (0, 1, 2), "dp")]
FLIGHT = "flight-recorder:gloo"
KEY_ERROR = Raised("KeyError", "sample", where="data.py:7 in load", phase="load", time=2, own=True)
LOST = Raised("RuntimeError", "Connection closed by peer [192.0.2.2]:9", time=1)
CHECK = Raised("WrongResult", "the loss is off", where="suite.py:3 in case", check=True)
NO_STORE = Raised(
    "DistStoreError",
    "torch.distributed.DistStoreError: wait timeout after 600000ms, keys: /default_pg/0//cuda//0",
)
IN_USE = Raised(
    "DistNetworkError",
    "The server socket has failed to listen on any local network address. name: EADDRINUSE",
)
OOM_LOG = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
FAULT_LOG = "Fatal Python error: Segmentation fault"
WATCHDOG_LOG = (
    "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=1, OpType=ALLREDUCE"
)
TRACEBACK = 'Traceback (most recent call last):\n  File "x.py", line 1\nValueError: bad option'
BACKWARD = "site-packages/torch/autograd/graph.py:9 in backward\ntrain.py:1 in step"
SIZE_LOG = "[enforce fail at pair.cc:456] op.preamble.length <= op.nbytes. 44 vs 4"
OLD_NCCL = {"nccl": "2.26.2", "torch": "2.7.0"}


def op(seq=1, name="all_reduce", group="0", source=CALLS, finished=False, **fields):
    return Operation(source, group, seq, name, finished, **fields)


def done(*arguments, **fields):
    return op(*arguments, finished=True, **fields)


def rank(index, *operations, **fields):
    usual = {"host": "ab"[index > 1], "phase": "run", "where": f"train.py:{10 + index} in step"}
    return RankEvidence(index, groups=GROUPS, operations=[*operations], **usual | fields)


def left(index, *operations, **fields):
    return rank(
        index, *operations, **{"finished": True, "exit_code": 0, "phase": "teardown"} | fields
    )


def raising(index, error, *operations):
    return rank(index, *operations, error=error, exit_code=1)


def skipping(index, *operations):
    return rank(index, *operations, skipped=f"no fp8 on {index}", exit_code=0)


def unstarted(index):
    return RankEvidence(index, "ab"[index > 1])


def launcher(exit_code, log="", host="a"):
    return LauncherEvidence("torchrun", host, "launch", exit_code, log)


def ran(*ranks, loaded=(), **fields):
    versions = [{"versions": {"torch": version}} for version in loaded] or [{}] * len(ranks)
    reports = [RankReport(r, loaded=own) for r, own in zip(ranks, versions, strict=True)]
    return Ran(CaseEvidence([*ranks], **fields), [NodeReport("a", reports)])


def stalled(*ranks, **fields):
    return ran(*ranks, **{"ending": "stall", "limit": 30} | fields)


def timed_out(*ranks, **fields):
    return ran(*ranks, ending="timeout", limit=900, **fields)


def each(make, *arguments, **fields):
    return [make(index, *arguments, **fields) for index in range(3)]


def around(middle, *operations, **fields):
    """Ranks 0 and 2, alike, either side of rank 1."""
    return rank(0, *operations, **fields), middle, rank(2, *operations, **fields)


def unready(a, b):
    return Unready([("a", a), ("b", b)])


WAITING = op()
FINALLY = op(name="barrier", handling=KEY_ERROR)
MAX = done(size=4, dtype="float32", detail="MAX")
SUM = done(size=4, dtype="float32", detail="SUM")

SCENARIOS = {
    **{obstacle.name.lower(): Stopped(obstacle, "the reason") for obstacle in Obstacle},
    "no longer fits, for a lost node": Stopped(Obstacle.NO_LONGER_FITS, "b was lost", "b"),
    "harness error on a node": Stopped(Obstacle.HARNESS_ERROR, "it failed", "b"),
    "unbuilt": unready(Readiness(), Readiness(unbuilt=(Cause.BUILD_FAILURE, "no wheel\n" + "\n".join(map(str, range(14)))))),
    "import crashes": unready(Readiness(), Readiness(broken=launcher(-11, FAULT_LOG, "b"))),
    "import raises": unready(Readiness(broken=launcher(1, TRACEBACK)), Readiness()),
    "import runs out of GPU memory": unready(Readiness(broken=launcher(1, OOM_LOG)), Readiness()),
    "library missing": unready(Readiness("torchao"), Readiness("torchao")),
    "module missing": unready(Readiness("torch.new"), Readiness("torch.new")),
    "library missing on one node": unready(Readiness(), Readiness("torchao")),
    "torch missing": unready(Readiness("torch"), Readiness("torch")),
    "passes": ran(*each(left, done()), launchers=[launcher(0)], full_directories={"a": "/t"}),
    "passes, with Flight Recorder's copies at odds": ran(left(0, done(source=FLIGHT)), left(1, done(1, "broadcast", source=FLIGHT))),
    "passes, after a refused call was put right": ran(left(0, op(failed=True, group="pp"), done()), left(1, done()), left(2, done())),
    "passes, with sends and recvs of other sizes": ran(left(0, done(1, "send", peer=1, size=1)), left(1, done(1, "recv", peer=0, size=2))),
    "passes, with one form of a call unsized": ran(left(0, done(size=4)), left(1, done())),
    "another torch": ran(*each(left), loaded=["2.7.1", "2.7.1", "2.8.0"]),
    "another torch, and a crash": ran(left(0), rank(1, exit_code=-11), left(2), loaded=["2.7.1", "2.7.1", "2.8.0"]),
    "unkillable after a pass": ran(left(0), left(1, unkillable=True), left(2)),
    "unkillable in a hang": stalled(*around(rank(1, unkillable=True), WAITING)),
    "full disk": ran(rank(0, exit_code=-9), full_directories={"a": "/scratch"}, versions=OLD_NCCL),
    "full disk, and a wrong result": ran(raising(0, CHECK), full_directories={"a": "/scratch"}),
    "launcher fails after its ranks": ran(*each(left), launchers=[launcher(0), launcher(1, host="b")]),
    "launcher crashes": ran(*each(unstarted), launchers=[launcher(1, host="b"), launcher(-11, OOM_LOG)]),
    "launcher raises": ran(*each(unstarted), launchers=[launcher(1, TRACEBACK)]),
    "launcher is killed": ran(raising(0, LOST), rank(1), launchers=[launcher(-1, TRACEBACK)]),
    "launcher hangs": stalled(unstarted(0), unstarted(1), rank(2), launchers=[launcher(None, host="b"), launcher(None)]),
    "launcher exits 0 with no rank": ran(*each(unstarted), launchers=[launcher(0, TRACEBACK)]),
    "launcher fails for its victims": ran(raising(0, LOST, op()), rank(1), launchers=[launcher(1)]),
    "launcher ends the ranks": ran(*each(rank, exit_code=-15, ended_by_launcher=True)),
    "segfault": ran(raising(0, LOST), rank(1, exit_code=-11, log=OOM_LOG), rank(2), versions=OLD_NCCL),
    "segfault with a stack": ran(rank(0, exit_code=-11, log=FAULT_LOG)),
    "segfault at exit": ran(left(0), left(1, exit_code=-11)),
    "status 1 at exit": ran(left(0), left(1, exit_code=1)),
    "killed": ran(rank(0, exit_code=-9, exit_time=5), rank(1, exit_code=-15, exit_time=0.5, oom_killed=True)),
    "killed for memory": ran(rank(0, exit_code=-9, oom_killed=True)),
    "aborts": ran(rank(0, exit_code=-6)),
    "aborts with a cause": ran(rank(0, exit_code=-6, log=OOM_LOG)),
    "exits 0 early": ran(rank(0, exit_code=0, log=OOM_LOG)),
    "exits 1 after a skip": ran(rank(0, exit_code=1, skipped="no fp8")),
    "raises": ran(raising(0, LOST), raising(1, KEY_ERROR), raising(2, CHECK), versions=OLD_NCCL),
    "raise in turn": ran(*(raising(i, replace(KEY_ERROR, message=f"m{i}", time=9 - i)) for i in range(6))),
    "raises nothing in words": ran(raising(0, Raised("StopIteration", ""))),
    "raises in a library": ran(raising(0, replace(KEY_ERROR, own=False))),
    "raises CUDA's error": ran(raising(0, replace(KEY_ERROR, message="CUDA said no"))),
    "raises NCCL's error": ran(raising(0, replace(KEY_ERROR, message="NCCL said no"))),
    "raises NCCL's error, which the log explains": ran(rank(0, error=Raised("E", "NCCL said no"), log=OOM_LOG)),
    "raises, with an old error in the log": ran(rank(0, error=KEY_ERROR, log=OOM_LOG)),
    "raises a known error": ran(raising(0, Raised("E", "x", traceback=OOM_LOG))),
    "port in use": ran(raising(0, IN_USE), raising(1, CHECK)),
    "port in use, and an error": ran(raising(0, IN_USE), raising(1, KEY_ERROR)),
    "store times out for one": ran(raising(0, NO_STORE, op()), rank(1), raising(2, NO_STORE, op())),
    "wrong on one": ran(left(0), raising(1, CHECK)),
    "wrong on all": ran(raising(0, CHECK), raising(1, CHECK)),
    "wrong on the only rank": ran(raising(0, replace(CHECK, message=""))),
    "wrong, and the check says whose": ran(raising(0, replace(CHECK, culprits=(-1, 0, 2, 3))), raising(1, CHECK), left(2)),
    "only victims": ran(raising(0, LOST, op()), rank(1, op()), rank(2, op())),
    "watchdog aborts a victim": ran(rank(0, op(), exit_code=-6, log=WATCHDOG_LOG), rank(1, op()), rank(2)),
    "victim's last call looks finished": ran(raising(0, LOST, done(), done(2)), rank(1, done()), rank(2, done(), op(2))),
    "swallowed error": ran(left(0, done(), op(2, failed=True), done(source=FLIGHT)), left(1, done(), done(2)), left(2, done())),
    "all skip": ran(*each(skipping)),
    "skip strands a chain": stalled(skipping(0), rank(1, op(group="pp")), rank(2, op(group="tp"))),
    "skip strands a victim": ran(skipping(0), raising(1, LOST), left(2)),
    "skip beside an idler": stalled(skipping(0), rank(1, op(group="pp")), rank(2)),
    "skip beside a stuck pair": stalled(skipping(0), rank(1, op(group="tp")), rank(2)),
    "skip beside a mismatch": ran(skipping(0), left(1, replace(MAX, group="tp")), left(2, replace(SUM, group="tp"))),
    "skip beside a wrong result": ran(skipping(0), raising(1, CHECK)),
    "other reduce op": ran(left(0, SUM), left(1, MAX), left(2, SUM), versions=OLD_NCCL),
    "other call, in a hang": stalled(*around(rank(1, op(1, "broadcast"), phase="sync"), WAITING)),
    "other call, seen twice": stalled(*around(rank(1, op(1, "barrier", source=FLIGHT), op(1, "broadcast")), op(source=FLIGHT), op())),
    "other calls, in a tie and by a minority": stalled(rank(0, op(1, "gather", "pp"), op(source=FLIGHT)), rank(1, op(group="pp"), op(source=FLIGHT)), rank(2, op(1, "barrier", source=FLIGHT))),
    "other size, and an abort": ran(*around(rank(1, op(dtype="int8", size=8), exit_code=-6), op(dtype="int8", size=4))),
    "other size, and a refusal": ran(*around(raising(1, KEY_ERROR, op(dtype="int8", size=8, failed=True)), op(dtype="int8", size=4))),
    "other size, and an error of its own": ran(*around(raising(1, KEY_ERROR, op(dtype="int8", size=8)), op(dtype="int8", size=4))),
    "other size, and a segfault": ran(*around(rank(1, op(dtype="int8", size=8, failed=True), exit_code=-11), op(dtype="int8", size=4))),
    "other size, and victims": ran(raising(0, LOST, op(dtype="int8", size=8)), rank(1, op(dtype="int8", size=4)), rank(2, op(dtype="int8", size=4))),
    "other op, and a wrong result": ran(left(0, SUM), left(1, MAX), raising(2, CHECK, SUM)),
    "other call long ago": ran(left(0, done(200, history=1)), left(1, done(200, history=2)), left(2, done(200, history=1))),
    "two other calls": ran(left(0, SUM, done(2, "gather")), left(1, MAX, done(2)), left(2, SUM, done(2))),
    "six different calls": ran(*(left(index, done(dtype="int8", size=index)) for index in range(6))),
    "hidden exception": stalled(*around(rank(1, FINALLY), WAITING)),
    "hidden exception, in a deadlock": stalled(*around(rank(1, replace(FINALLY, group="tp"), done(group="self")), WAITING)),
    "hidden exception, and then stuck": stalled(*around(rank(1, done(group="self"), done(2, group="self", handling=KEY_ERROR), done(source=FLIGHT, group="self")), WAITING)),
    "a handler that all are in": stalled(rank(0, FINALLY), rank(1, op(handling=KEY_ERROR))),
    "a victim's handler": stalled(*around(rank(1, op(1, "barrier", handling=LOST)), WAITING)),
    "a waiting rank's handler": stalled(rank(0, op(handling=KEY_ERROR)), rank(1), rank(2, op())),
    "stuck": stalled(*around(rank(1, phase="load", gpu="3"), WAITING), versions=OLD_NCCL),
    "stuck, after a refused call": stalled(*around(rank(1, op(failed=True, group="tp")), WAITING)),
    "stuck, seen twice": stalled(*around(rank(1), op(1, "gather", source=FLIGHT), op())),
    "stuck down a chain": stalled(rank(0, op(group="pp")), rank(1, op(group="tp")), rank(2)),
    "stuck in two places": stalled(rank(0), rank(1, op(group="pp"), op(group="tp")), rank(2)),
    "stuck, alone in a group": stalled(*around(rank(1, op(group="self")), WAITING)),
    "never sends": stalled(rank(0, op(1, "recv", peer=1)), rank(1), left(2)),
    "never receives": stalled(rank(0, op(1, "send", peer=2)), left(1), rank(2)),
    "recv from anyone": stalled(rank(0, op(1, "recv")), rank(1, done(1, "send", peer=0), op(2, "send", peer=0))),
    "stopped inside": stalled(*around(rank(1, op(), state="stopped"), WAITING)),
    "stopped at the timeout": timed_out(*around(rank(1, state="stopped"), WAITING), advancing=True),
    "in the kernel": stalled(*around(rank(1, state="disk-sleep", busy=True), WAITING)),
    "computing": timed_out(rank(0, op()), rank(1, busy=True), rank(2, busy=True)),
    "holds the GIL": stalled(*around(rank(1, op(), responsive=False), done(), op(2))),
    "holds the GIL, after a send": stalled(rank(0, done(1, "recv", peer=1), op()), rank(1, op(1, "send", peer=0), responsive=False), rank(2, op())),
    "holds the GIL, inside": stalled(*around(rank(1, op(), responsive=False), WAITING)),
    "stuck kernel": stalled(*around(rank(1, done(), op(2, queued=True), op(3, queued=True)), done(), op(2), op(3, queued=True))),
    "two may be unseen": stalled(rank(0, op()), rank(1, op(queued=True)), rank(2, stack=BACKWARD, partly_recorded=True)),
    "busy on gloo is not unseen": stalled(rank(0, op()), rank(1, busy=True, partly_recorded=True), rank(2)),
    "exits while others wait": stalled(rank(0, op()), left(1), rank(2)),
    "exits in its own phase": stalled(*around(left(1, phase="eval"), WAITING)),
    "only long": timed_out(*around(rank(1, busy=True), WAITING), advancing=True),
    "a member left no record": stalled(rank(0, op()), rank(1, op())),
    "transport": stalled(*each(rank, op(1, "gather", source=FLIGHT), op())),
    "transport on NCCL": stalled(*each(rank, op()), backend="nccl", transports=["NET/IB", "P2P"]),
    "transport on NCCL, unlogged": stalled(*each(rank, op()), backend="nccl"),
    "transport between two": stalled(rank(0, op(1, "send", peer=1)), rank(1, op(1, "recv", peer=0))),
    "transport in init": stalled(*each(rank, op(1, "init_process_group"), phase="init")),
    "group of unknown members": stalled(rank(0, op(group="?")), rank(1)),
    "group of unknown members, with two": stalled(rank(0, op(2, group="?")), rank(1, done(group="?"))),
    "deadlock": stalled(rank(0, op()), rank(1, op(group="tp")), rank(2, op())),
    "deadlock of equals": stalled(rank(0, op(1, "recv", peer=1)), rank(1, op(1, "recv", peer=0)), rank(2, op())),
    "deadlock, with a minority": stalled(rank(0, op()), rank(1, op(group="dp")), rank(2, op())),
    "all idle": stalled(*each(rank)),
    "all busy": timed_out(*each(rank, busy=True)),
    "the only rank is idle": stalled(rank(0, responsive=False)),
    "two are idle": stalled(left(0), rank(1), rank(2)),
    "idle beside an unstarted rank": stalled(unstarted(0), rank(1, stack=BACKWARD, partly_recorded=True)),
    "idlers may be unseen": stalled(left(0), rank(1, stack=BACKWARD, partly_recorded=True), rank(2)),
    "two idle, in different phases": stalled(rank(0, phase="load"), rank(1)),
    "the last idler computes": timed_out(left(0), rank(1, busy=True)),
    "only long, in different phases": timed_out(rank(0, phase="load"), rank(1), advancing=True),
    "two stopped": stalled(rank(0, op(), state="stopped"), rank(1, op(), state="stopped"), rank(2, op())),
    "stuck, and another in the kernel": stalled(rank(0, op()), rank(1), rank(2, state="disk-sleep")),
    "deep in torch.distributed, but not on top": stalled(rank(0, op()), rank(1, stack="mine.py:1 in f\nlib/torch/distributed/x.py:1 in g"), rank(2)),
    "stuck kernel, past where a peer waits": stalled(rank(0, op()), rank(1, done(), op(2, queued=True)), rank(2)),
    "held elsewhere, though it has enqueued": stalled(rank(0, op()), rank(1, op(), op(group="tp")), rank(2, op())),
    "deadlock, with the minority last": stalled(rank(0, op(group="dp")), rank(1, op()), rank(2, op())),
    "an earlier handler is over": stalled(*around(rank(1, done(group="self"), done(2, group="self", handling=KEY_ERROR), done(3, group="self")), WAITING)),
    "reduce from C++ meets one from Python": ran(left(0, done(1, "reduce", detail="SUM root 0")), left(1, done(1, "reduce", detail="root 0"))),
    "skip beside the transport": stalled(skipping(0), rank(1, op(group="tp")), rank(2, op(group="tp"))),
    "skips a backward, and sends": stalled(*around(rank(1, op(1, "send", peer=0)), op(source=FLIGHT), stack=BACKWARD)),
    "skips a backward on a GPU": stalled(*around(rank(1, op(group="tp", dtype="float32", detail="SUM")), op(dtype="float32"))),
    "alone in a backward": stalled(*around(rank(1, op(group="tp", source=FLIGHT, dtype="Float"), stack=BACKWARD), op(dtype="float32", detail="SUM"))),
    "skips a backward, and gloo aborts": ran(*around(rank(1, op(), exit_code=-6, log=SIZE_LOG, stack="lib/torch/distributed/c10d.py:1 in all_reduce"), error=LOST, exit_code=1, stack=BACKWARD)),
    "cancelled": ran(*around(rank(1), WAITING), ending="cancel"),
    "cancelled after an error": ran(*around(raising(1, KEY_ERROR), WAITING), ending="cancel"),
    "stale lock": stalled(*around(rank(1, lock="/cache/op/lock"), WAITING)),
    "stale lock, for all": stalled(*each(rank, lock="/cache/op/lock")),
    "lock of a rank that builds": stalled(*around(rank(1, stack="torch/utils/cpp_extension.py:1 in build"), lock="/cache/op/lock")),
}  # fmt: skip
