import json
import math
from dataclasses import replace

import pytest

from harness.comparison.changes import Change
from harness.comparison.compare import compare
from harness.comparison.measures import Measure
from harness.comparison.sides import Pair, sides_of
from harness.diagnosis.known_bugs import known_bugs
from harness.errors import UsageError
from harness.model.records import KnownFailure, Metric, Policy, StackOnNode
from tests.support.made_up_runs import attempt, hang, noisy, sweep, timed, write_run

CASE = "a[ranks=2]"
STEADY = [attempt("steady[ranks=2]", stack) for stack in ("old", "new")]


def launches(stack, statuses):
    return [
        attempt(CASE, stack, status, repeat=repeat)
        for repeat, status in enumerate(statuses.split(), 1)
    ]


def compared(tmp_path, attempts, **options):
    return compare(write_run(tmp_path / "run", attempts, **options))


def verdicts(comparison):
    return {change.metric: change.verdict for change in comparison.changes}


@pytest.mark.parametrize(
    ("old", "new", "verdict", "exit_status"),
    [
        ("passed", "passed", None, 0),
        ("passed", "failed", "new-failure", 1),
        ("skipped", "failed", "new-failure", 1),
        ("failed", "passed", "fixed", 0),
        ("failed", "failed", "still-failing", 0),
        ("passed passed", "passed failed", "flaky", 1),
        ("passed failed", "failed passed", "flaky", 0),
        ("passed failed", "passed passed", "flaky", 0),
        ("passed", "skipped", "missing", 3),
        ("passed", "incomplete", "missing", 3),
        ("passed passed", "passed skipped", "missing", 3),
        ("incomplete", "incomplete", "missing", 3),
        ("passed", "", "missing", 3),
        ("failed", "skipped", "missing", 0),
        ("failed", "incomplete", "missing", 3),
        ("skipped", "incomplete", "missing", 3),
        ("skipped", "skipped", None, 0),
        ("skipped", "passed", None, 0),
    ],
)
def test_outcomes(tmp_path, old, new, verdict, exit_status):
    comparison = compared(tmp_path, [*STEADY, *launches("old", old), *launches("new", new)])
    assert verdicts(comparison).get("status") == verdict
    assert comparison.exit_status == exit_status


@pytest.mark.parametrize(
    ("before", "after", "verdict", "exit_status"),
    [
        ((1, 12), (12, 12), "new-failure", 1),
        ((1, 2), (2, 2), "new-failure", 1),
        ((7, 12), (12, 12), "new-failure", 1),
        ((2, 3), (3, 3), "still-failing", 0),
        ((11, 12), (12, 12), "still-failing", 0),
        ((1, 12), (6, 12), "flaky", 1),
        ((1, 12), (5, 12), "flaky", 0),
        ((12, 12), (1, 12), "flaky", 0),
    ],
)
def test_failing_more_often_than_the_baseline_fails(tmp_path, before, after, verdict, exit_status):
    attempts = [
        row
        for stack, (failed, total) in (("old", before), ("new", after))
        for row in launches(stack, "failed " * failed + "passed " * (total - failed))
    ]
    comparison = compared(tmp_path, attempts)
    assert (verdicts(comparison)["status"], comparison.exit_status) == (verdict, exit_status)


@pytest.mark.parametrize(
    ("old", "new", "note"),
    [
        ("passed", "failed", ""),
        ("skipped", "failed", "skipped on the baseline"),
        ("failed", "failed", ""),
        ("passed passed", "passed failed", "failed 1 of 2"),
        ("failed passed", "failed failed", "1 of 2 failed on the baseline"),
        ("failed passed", "passed passed", "on the baseline only"),
        ("passed", "skipped", "skipped"),
    ],
)
def test_a_change_of_status_says_what_it_was(tmp_path, old, new, note):
    [change] = compared(tmp_path, STEADY + launches("old", old) + launches("new", new)).changes
    assert (change.note, change.measure) == (note, None)


def test_another_kind_of_failure_is_noted(tmp_path):
    attempts = [attempt(CASE, "old", "failed"), hang(CASE, "new")]
    assert compared(tmp_path, attempts).changes[0].note == "was exception"


def test_comparing_nothing_is_not_a_pass(tmp_path):
    comparison = compared(tmp_path, launches("old", "skipped") + launches("new", "passed"))
    assert (comparison.exit_status, comparison.summary) == (3, "nothing could be compared")


def test_attempts_that_were_made_again_do_not_count(tmp_path):
    lost = attempt(CASE, "new", "failed", retried=True)
    interrupted = attempt(CASE, "new", "incomplete")
    attempts = [attempt(CASE, "old"), lost, interrupted, attempt(CASE, "new")]
    assert compared(tmp_path, attempts).exit_status == 0


def test_a_known_failure_is_shown_and_does_not_fail(tmp_path):
    policy = Policy(known_failures=[KnownFailure(CASE, "upstream bug", ["new"])])
    attempts = launches("old", "passed") + launches("new", "failed")
    comparison = compared(tmp_path, attempts, policy=policy)
    assert (comparison.exit_status, comparison.summary) == (0, "1 known failure")
    assert comparison.changes[0].note == "known: upstream bug"


def test_a_regression_has_a_ratio_and_an_interval(tmp_path):
    run = write_run(tmp_path, timed(CASE, "old", noisy(1)) + timed(CASE, "new", noisy(1.2, seed=1)))
    comparison = compare(run)
    [change] = comparison.changes
    assert (change.verdict, change.stack, change.launches) == ("slower", "new", 10)
    assert 1.17 < change.interval[0] < change.ratio < change.interval[1] < 1.23
    assert (comparison.exit_status, comparison.summary) == (1, "1 regression")
    assert change.p < 1e-6 and change.more_repeats is None
    assert comparison.table.loc[CASE].tolist() == ["passed", "passed", "slower"]
    assert verdicts(compare(tmp_path, threshold=0.3)) == {"step": "same"}


@pytest.mark.parametrize("flag", ["exclusive", "comparable"])
def test_shared_timings_get_no_verdict(tmp_path, flag):
    attempts = timed(CASE, "old", noisy(1)) + timed(CASE, "new", noisy(3), **{flag: False})
    comparison = compared(tmp_path, attempts)
    assert (comparison.changes, comparison.exit_status) == ([], 0)
    assert "No speed verdict" in comparison.notes[0]


def test_launches_are_paired_by_round(tmp_path):
    drift = [2.0**step for step in range(6)]
    new = timed(CASE, "new", [1.1 * value for value in drift])
    new[1] = attempt(CASE, "new", "failed", repeat=2)
    change = compared(tmp_path, timed(CASE, "old", drift) + new).changes[-1]
    assert (change.verdict, change.launches, change.ratio) == ("slower", 5, pytest.approx(1.1))


def test_memory_has_its_own_threshold_and_needs_no_quiet_node(tmp_path):
    attempts = [
        *timed(CASE, "old", [1000] * 3, "peak_memory", "bytes", exclusive=False),
        *timed(CASE, "new", [1030] * 3, "peak_memory", "bytes", exclusive=False),
    ]
    comparison = compared(tmp_path, attempts, policy=Policy(memory_threshold=0.02))
    assert (verdicts(comparison), comparison.exit_status) == ({"peak_memory": "slower"}, 1)
    assert verdicts(compare(tmp_path / "run", threshold=0.1)) == {"peak_memory": "same"}


def test_time_has_its_own_threshold(tmp_path):
    attempts = timed(CASE, "old", [1.0] * 3) + timed(CASE, "new", [1.1] * 3)
    policy = Policy(time_threshold=0.05, memory_threshold=0.5)
    assert compared(tmp_path, attempts, policy=policy).exit_status == 1


@pytest.mark.parametrize("threshold", [0, -0.1, math.inf, math.nan])
def test_a_threshold_must_be_a_size(tmp_path, threshold):
    with pytest.raises(UsageError, match="must be above 0"):
        compare(write_run(tmp_path, STEADY), threshold=threshold)


def test_one_launch_of_our_own_is_never_enough(tmp_path):
    attempts = [
        attempt(CASE, stack, metrics=sweep("all_reduce", 2, dict.fromkeys((8, 64, 512), seconds)))
        for stack, seconds in (("old", 1e-5), ("new", 1e-3))
    ]
    assert verdicts(compared(tmp_path, attempts)) == {"time": "inconclusive"}


def test_a_run_compares_its_stacks_before_it_has_a_verdict(tmp_path):
    assert compared(tmp_path, STEADY, verdict=None).exit_status == 0


def test_unsettled_start_up_times_are_kept_out_of_the_way(tmp_path):
    attempts = timed(CASE, "old", [1.0], "init") + timed(CASE, "new", [2.0], "init")
    comparison = compared(tmp_path, attempts)
    assert comparison.changes_of(CASE, comparison.pairs[0]) == []
    assert comparison.changes_of(CASE, comparison.pairs[0], minor=True) == comparison.changes != []


def test_a_lower_rate_is_slower(tmp_path):
    attempts = [
        *timed(CASE, "old", noisy(100), "read", "GB/s"),
        *timed(CASE, "new", noisy(50, seed=1), "read", "GB/s"),
    ]
    [change] = compared(tmp_path, attempts).changes
    assert change.verdict == "slower"
    assert 0.48 < change.interval[0] < change.ratio < change.interval[1] < 0.52


def test_a_sweep_is_judged_by_size_and_its_bandwidths_are_not_counted_again(tmp_path):
    attempts = [
        attempt(CASE, stack, repeat=repeat, metrics=sweep("all_reduce", 2, {8: 1e-5, 64: large}))
        for stack, large in (("old", 2e-5), ("new", 3e-5))
        for repeat in (1, 2, 3)
    ]
    changes = compared(tmp_path, attempts).changes
    assert [(c.metric, c.size, c.verdict) for c in changes] == [
        ("time", 8, "same"),
        ("time", 64, "slower"),
    ]
    assert changes[1].measure == ("time", "s", 64)


def test_too_few_launches_say_how_many_more_are_needed(tmp_path):
    [change] = compared(tmp_path, timed(CASE, "old", [1.0]) + timed(CASE, "new", [3.0])).changes
    assert (change.verdict, change.interval, change.more_repeats) == ("inconclusive", None, 2)


@pytest.mark.parametrize(
    ("name", "old", "new", "drifted"),
    [
        ("loss", [2.0], [2.0001], False),
        ("loss", [2.0], [2.02], True),
        ("loss", [0.0], [0.0], False),
        ("loss", [2000.0], [2001.0], False),
        ("loss", [1.9, 2.1], [2.0, 2.2], False),
        ("loss", [math.nan], [2.0], True),
        ("loss", [math.nan], [math.inf], False),
        ("gradient_error", [1e-4], [2e-4], False),
        ("gradient_error", [1e-4], [1e-3], True),
        ("gradient_error", [1e-3], [1e-5], False),
        ("gradient_error", [0.0], [1e-7], False),
        ("gradient_error", [0.0], [1e-3], True),
    ],
)
def test_numerical_drift(tmp_path, name, old, new, drifted):
    attempts = timed(CASE, "old", old, name, "") + timed(CASE, "new", new, name, "")
    comparison = compared(tmp_path, attempts)
    assert verdicts(comparison) == ({name: "drift"} if drifted else {})
    assert json.loads(json.dumps(comparison.to_json(), allow_nan=False))["exit_status"] == 0


@pytest.mark.parametrize(
    ("unit", "old", "new", "verdict", "exit_status"),
    [
        ("", [2.0], [math.nan], "drift", 1),
        ("", [2.0] * 3, [2.0, math.inf, 2.0], "drift", 1),
        ("", [math.nan] + [2.0] * 11, [math.nan] * 12, "drift", 1),
        ("s", [2.0], [math.nan], "drift", 1),
        ("GB/s", [2.0], [math.nan], "drift", 1),
        ("GB/s", [2.0], [0.0], "slower", 1),
        ("GB/s", [2.0] * 9, [2.0] * 8 + [0.0], "slower", 1),
        ("GB/s", [2.0], [-1.0], "slower", 1),
        ("GB/s", [1.01] * 3, [0.99] * 3, "same", 0),
        ("GB/s", [0.0] * 3, [0.0] * 3, None, 0),
        ("GB/s", [0.0] * 3, [2.0] * 3, None, 0),
        ("", [2.0], [0.0], "drift", 0),
        ("bytes", [0.0] * 3, [1.0] * 3, "slower", 1),
        ("bytes", [0.0] * 3, [1.0] * 2, "inconclusive", 0),
        ("bytes", [0.0] * 3, [0.0] * 3, None, 0),
    ],
)
def test_values_that_have_no_ratio_are_judged_too(tmp_path, unit, old, new, verdict, exit_status):
    attempts = timed(CASE, "old", old, "x", unit) + timed(CASE, "new", new, "x", unit)
    comparison = compared(tmp_path, attempts)
    assert (verdicts(comparison).get("x"), comparison.exit_status) == (verdict, exit_status)
    assert json.loads(json.dumps(comparison.to_json(), allow_nan=False))["summary"]


@pytest.mark.parametrize(
    ("unit", "old", "new", "fields"),
    [
        ("", 2.0, 3.0, {"ratio": 1.5, "note": ""}),
        ("", 2.0, math.nan, {"note": "not finite in 3 of 3"}),
        ("bytes", 0.0, 3.0, {"ratio": None, "note": "was 0", "launches": 3}),
    ],
)
def test_what_has_no_test_still_says_how_it_changed(tmp_path, unit, old, new, fields):
    attempts = timed(CASE, "old", [old] * 3, "x", unit) + timed(CASE, "new", [new] * 3, "x", unit)
    [change] = compared(tmp_path, attempts).changes
    assert {name: getattr(change, name) for name in fields} == fields


def test_a_rate_that_stops_is_not_hidden_by_its_step_time(tmp_path):
    attempts = [
        attempt(CASE, stack, metrics=[Metric(0, "step", "s", 1), Metric(0, "t", "tokens/s", rate)])
        for stack, rate in (("old", 900), ("new", 0))
    ]
    comparison = compared(tmp_path, attempts)
    assert verdicts(comparison) == {"step": "inconclusive", "t": "slower"}
    assert (comparison.changes[1].ratio, comparison.changes[1].note) == (0, "zero in 1 of 1")


@pytest.mark.parametrize(
    ("kind", "spellings"),
    [
        ("time", "s,S,sec,secs,Seconds, second ,ms,msec,millis,milliseconds,us,µs,μs,usec,ns,min"),
        ("time", "minutes,h,hrs,hours,s/it,ms / step,seconds per step,wall_seconds,sec.,s (wall)"),
        ("memory", "bytes,Byte,B,kB,KiB,mb,MiB,megabytes,GB,gibibytes,TB,TiB,MiB/rank"),
        ("rate", "GB/s,/s,it/sec,tokens per second,tokens_per_sec,tokens/s/gpu,samples/min,Gbps"),
        ("rate", "MBps,Hz,fps,QPS,TFLOPS,TFLOP/s,steps / Second,per second"),
        ("number", ",%,steps,groups,percent,tokens,m,nats/token,epochs,x,perplexity,samples"),
    ],
)
def test_a_unit_means_the_same_in_any_spelling(kind, spellings):
    units = spellings.split(",")
    assert {unit: Measure("x", unit).kind.value for unit in units} == dict.fromkeys(units, kind)


@pytest.mark.parametrize(
    ("old", "new", "value", "verdict"),
    [
        ("seconds", "seconds", 3, "slower"),
        ("s", "milliseconds", 3000, "slower"),
        ("min", "s", 60, "same"),
        ("GiB", "MiB", 1024, "same"),
        ("GB", "bytes", 1e9, "same"),
        ("GB/s", "Gbps", 8, "same"),
        ("it/s", "it/min", 20, "slower"),
        ("TFLOP/s", "GFLOP/s", 1000, "missing"),
        ("s", "bytes", 1, "missing"),
    ],
)
def test_the_candidate_is_read_in_the_baselines_unit(tmp_path, old, new, value, verdict):
    attempts = timed(CASE, "old", [1] * 3, "x", old) + timed(CASE, "new", [value] * 3, "x", new)
    [change] = compared(tmp_path, attempts).changes
    assert (change.verdict, change.unit) == (verdict, old)


def test_a_metric_that_is_no_longer_recorded_is_missing(tmp_path):
    comparison = compared(tmp_path, [*timed(CASE, "old", [1.0]), attempt(CASE, "new")])
    assert verdicts(comparison) == {"step": "missing"}
    assert comparison.changes[0].note == "not recorded"


def test_the_slowest_rank_sets_a_time_but_sweeps_take_the_mean(tmp_path):
    metrics = [Metric(rank, "step", "s", 1.0 + rank) for rank in range(3)]
    metrics += [Metric(rank, "time", "s", 1.0 + rank, size=8) for rank in range(3)]
    comparison = compared(tmp_path, [attempt(CASE, s, metrics=metrics) for s in ("old", "new")])
    assert {change.metric: change.before for change in comparison.changes} == {"step": 3, "time": 2}


def test_every_stack_is_set_against_the_first(tmp_path):
    attempts = [attempt(CASE, "a"), attempt(CASE, "b", "failed"), attempt(CASE, "c")]
    table = compared(tmp_path, attempts).table
    assert table.columns.tolist() == ["a", "b", "c", "b vs a", "c vs a"]
    assert table.loc[CASE, "b vs a"] == "new-failure"


def test_what_differs(tmp_path):
    same = {"python": "3.11"}
    tuned = {"settings": {"NCCL_ALGO": "Ring"}, "asked": {"env": {"OWN": "1"}}}
    nodes = [
        StackOnNode("old", "n1", versions={**same, "nccl": "2.26"}, paths={"nccl": "/a"}),
        StackOnNode("old", "n2", transports=["NET/IB"], interfaces=["mlx5_0:1"]),
        StackOnNode(
            "new", "n1", versions={**same, "nccl": "2.27"}, paths={"nccl": "/b"}, **tuned
        ),
        StackOnNode(
            "new", "n2", transports=["NET/Socket"], interfaces=["eth0"],
            nccl_config={"NCCL_IB_DISABLE": "1"}, **tuned,
        ),
    ]  # fmt: skip
    differences = compared(tmp_path, STEADY, nodes=nodes).differences
    assert [(item.title, item.before, item.after) for item in differences] == [
        ("nccl", "2.26", "2.27"),
        ("NCCL_ALGO", None, "Ring"),
        ("OWN", None, "1"),
        ("NCCL_IB_DISABLE in nccl.conf", None, "1 on n2"),
        ("interfaces", "mlx5_0:1", "eth0"),
        ("transports", "NET/IB", "NET/Socket"),
    ]


class TestTwoRuns:
    def test_their_only_stacks_are_matched_whatever_their_names(self, tmp_path):
        before = write_run(tmp_path / "monday", timed(CASE, "x", noisy(1, 5)))
        after = write_run(tmp_path / "friday", timed(CASE, "y", noisy(1.3, 8, seed=1)))
        comparison = compare(before.path, str(after.path))
        [change] = comparison.changes
        assert (change.baseline, change.stack, change.verdict) == ("monday", "friday", "slower")
        assert comparison.warnings == []

    def test_stacks_are_matched_by_name_and_a_dropped_one_is_not_a_pass(self, tmp_path):
        before = write_run(tmp_path / "1", [attempt(CASE, "a", "failed"), attempt(CASE, "b")])
        after = write_run(tmp_path / "2", [attempt(CASE, "b")])
        comparison = compare(before, after)
        assert (comparison.changes, comparison.exit_status) == ([], 3)
        assert comparison.warnings == ["Stack a is only in the first run."]

    def test_stacks_that_cannot_be_matched_are_refused(self, tmp_path):
        before = write_run(tmp_path / "1", [attempt(CASE, stack) for stack in "ab"])
        after = write_run(tmp_path / "2", [attempt(CASE, stack) for stack in "cd"])
        with pytest.raises(UsageError, match="no stack name in common"):
            compare(before, after)

    def test_timings_that_one_of_them_shared_get_no_verdict(self, tmp_path):
        alone = write_run(tmp_path / "1", timed(CASE, "x", noisy(1)))
        shared = write_run(tmp_path / "2", timed(CASE, "x", noisy(3), exclusive=False))
        assert compare(alone, shared).changes == compare(shared, alone).changes == []

    def test_a_new_case_counts_only_if_it_fails(self, tmp_path):
        before = write_run(tmp_path / "1", [STEADY[0]])
        added = [attempt(CASE, "old", "failed"), attempt("b[ranks=2]", "old")]
        [change] = compare(before, write_run(tmp_path / "2", [STEADY[0], *added])).changes
        assert (change.case, change.note, change.fails) == (CASE, "absent on the baseline", True)

    def test_a_case_that_is_gone_is_missing(self, tmp_path):
        before = write_run(tmp_path / "1", [STEADY[0], attempt(CASE, "old")])
        comparison = compare(before, write_run(tmp_path / "2", [STEADY[0]]))
        assert (comparison.summary, comparison.exit_status) == ("1 missing", 3)

    def test_other_hardware_and_backends_bring_warnings(self, tmp_path):
        def run(gpu, backend, nodes):
            node = StackOnNode("s", "n1", gpus=[gpu])
            attempts = [attempt(CASE, "s", nodes=nodes)]
            return write_run(tmp_path / gpu, attempts, nodes=[node], backend=backend)

        backends, gpus, nodes = compare(run("A100", "nccl", 1), run("H100", "gloo", 2)).warnings
        assert "nccl against gloo" in backends
        assert "A100 against H100" in gpus
        assert "numbers of nodes" in nodes

    def test_a_run_without_a_verdict_is_not_a_pass(self, tmp_path):
        finished = write_run(tmp_path / "1", STEADY)
        killed = write_run(tmp_path / "2", STEADY, verdict=None)
        assert compare(finished, killed).exit_status == 3
        assert compare(finished, killed).unfinished == [str(killed.path)]
        assert compare(killed.path).summary == "1 unfinished run"


def test_a_known_bug_excuses_a_case_only_if_it_is_every_failure(tmp_path):
    policy = Policy(known_failures=[KnownFailure("a", "upstream", bug="lib#1")])

    def known(name, *bugs):
        attempts = [attempt(CASE, "old"), attempt(CASE, "new")]
        attempts += [
            attempt(CASE, "new", "failed", bugs=b, repeat=n) for n, b in enumerate(bugs, 2)
        ]
        return sides_of(write_run(tmp_path / name, attempts, policy=policy))[1].outcomes[CASE].known

    assert known("every", ["lib#1"], ["lib#1"]) == "upstream"
    assert known("some", ["lib#1"], []) is None


def test_a_side_has_its_cases_in_the_plans_order_and_knows_which_are_required(tmp_path):
    names = ["c[n=1]", "a[n=1]", "b[n=1]"]
    planned = [{"id": name, "suite": "demo", "ranks": 2, "params": {}} for name in names[:2]]
    attempts = [attempt(name, "s") for name in reversed(names)]
    options = {"cases": planned, "policy": Policy(required=["a[n=1]"]), "stacks": []}
    (side,) = sides_of(write_run(tmp_path / "run", attempts, **options))
    required = [(name, outcome.required) for name, outcome in side.outcomes.items()]
    assert required == list(zip(names, [False, True, False], strict=True))


@pytest.mark.parametrize(("profile", "believed"), [("bench", [1]), ("nccl-tests", [1, 2])])
def test_a_launch_that_was_cut_off_is_believed_only_of_nccl_tests(tmp_path, profile, believed):
    whole, cut_off = timed(CASE, "s", [1, 2])
    attempts = [whole, replace(cut_off, status="incomplete")]
    (side,) = sides_of(write_run(tmp_path / "run", attempts, profile=profile))
    assert side.outcomes[CASE].values(Measure("step", "s")) == believed


def test_one_launch_that_turned_nan_is_not_outvoted(tmp_path):
    (side,) = sides_of(write_run(tmp_path / "run", timed(CASE, "s", [math.nan, 1, 1], "loss", "")))
    assert math.isnan(side.outcomes[CASE].typical(Measure("loss", "")))


def test_a_sweep_is_laid_over_nccl_tests_only_where_both_have_the_case(tmp_path):
    def side(profile, *cases):
        attempts = [attempt(case, "s") for case in cases]
        return sides_of(write_run(tmp_path / profile, attempts, profile=profile))[0]

    assert Pair(side("nccl-tests", CASE, "b[n=1]"), side("bench", CASE, "c[n=1]")).cases == [CASE]


@pytest.mark.parametrize(
    ("name", "unit", "after", "threshold", "status"),
    [
        ("step", "s", 1.3, 0.5, 0),
        ("step", "s", 1.04, 0.01, 1),
        ("loss", "", 1.3, 0.5, 0),
        ("loss", "", 1.3, 0.2, 1),
        ("loss", "", 1.0005, 0.0001, 1),
        ("loss_error", "", 1.3, 0.5, 0),
        ("loss_error", "", 1.3, 0.2, 1),
    ],
)
def test_a_metrics_own_threshold_decides(tmp_path, name, unit, after, threshold, status):
    attempts = timed(CASE, "old", noisy(1, noise=1e-5), name, unit)
    attempts += timed(CASE, "new", noisy(after, seed=1, noise=1e-5), name, unit)
    policy = Policy(thresholds={name: threshold})
    assert compared(tmp_path, attempts, policy=policy).exit_status == status


def test_repeating_until_settled_widens_the_interval_only_within_a_run(tmp_path):
    def width(name, apart, **manifest):
        old, new = timed(CASE, "old", noisy(1)), timed(CASE, "new", noisy(1.2, seed=1))
        sides = {"a": old, "b": new} if apart else {"a": old + new}
        runs = [write_run(tmp_path / name / key, rows, **manifest) for key, rows in sides.items()]
        (change,) = compare(*runs).changes
        return change.interval[1] - change.interval[0], change.p

    assert width("auto", False, auto_repeat=True) > width("fixed", False)
    assert width("two auto", True, auto_repeat=True) == width("two", True)


@pytest.mark.parametrize(
    ("old", "strict", "status"), [("skipped", False, 0), ("skipped", True, 1), ("passed", False, 1)]
)
def test_a_bug_that_no_release_fixes_counts_where_the_baseline_passed(
    tmp_path, old, strict, status
):
    bug = next(name for name, entry in known_bugs().items() if not entry.fixed)
    attempts = [attempt(CASE, "old", old), attempt(CASE, "new", "failed", bugs=[bug])]
    comparison = compared(tmp_path, STEADY + attempts, policy=Policy(strict=strict))
    assert comparison.exit_status == status
    assert comparison.changes[0].note.endswith(f"bug {bug}")


def test_failing_with_another_symptom_is_new(tmp_path):
    lines = {"old": "mean: is zero", "new": "sum: is zero"}
    attempts = [attempt(CASE, stack, "failed", symptoms=[line]) for stack, line in lines.items()]
    (change,) = compared(tmp_path, attempts).changes
    assert (change.fails, change.note) == (True, "in another way than on the baseline")


@pytest.mark.parametrize(
    ("verdict", "fails", "after", "expected"),
    [
        ("drift", True, math.nan, True),
        ("drift", True, 2.0, False),
        ("drift", False, math.nan, False),
        ("slower", True, math.nan, False),
    ],
)
def test_which_changes_are_counted_as_not_finite(verdict, fails, after, expected):
    change = Change(CASE, "new", "old", verdict=verdict, fails=fails, after=after)
    assert change.not_finite is expected
