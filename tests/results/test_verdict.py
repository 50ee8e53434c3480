from dataclasses import replace

import pytest

from harness.model.records import Attempt, KnownFailure, Manifest, Policy, Verdict
from harness.model.vocabulary import ExitStatus
from harness.results.verdict import reconciled, verdict_of, verdict_of_a_search, with_gap


def manifest_of(names, stacks="s", **fields):
    cases = [{"id": name, "suite": name, "ranks": 2, "params": {}} for name in names]
    return Manifest("id", "", [], "gloo", "quick", [{"name": s} for s in stacks], cases, **fields)


def attempt(name, status, number=1):
    """`lost` and `oom` are incomplete for that cause, and `NAME:2` is in the second round."""
    status, _, repeat = status.partition(":")
    cause = {"lost": "node-lost", "oom": "host-oom"}.get(status)
    fields = {"cause": cause, "message": f"why {number}", "unplaced": name == "huge"}
    status = "incomplete" if cause else status
    return Attempt(name, name, "s", number, 2, 1, "gloo", status, repeat=int(repeat or 1), **fields)


def verdict(statuses, cut_short=None, comparison=None, **fields):
    """`statuses` has, for each planned case, the statuses of its attempts."""
    manifest = manifest_of(statuses, **fields)
    attempts = [
        attempt(name, status, number)
        for name, own in statuses.items()
        for number, status in enumerate(own.split(), 1)
    ]
    return verdict_of(manifest, reconciled(manifest, attempts), cut_short, comparison)


KNOWN = {"policy": Policy(known_failures=[KnownFailure("a", "why")])}
PASSED_AND_SKIPPED = {"a": "passed", "b": "skipped"}


@pytest.mark.parametrize(
    ("statuses", "fields", "status", "summary"),
    [
        (PASSED_AND_SKIPPED, {}, 0, "1 passed, 1 skipped on gloo"),
        ({"a": "passed", "b": "failed"}, {}, 1, "1 passed, 1 failed on gloo"),
        ({"a": "", "b": "failed"}, {}, 1, "1 failed, 1 incomplete on gloo; 1 did not finish"),
        ({"a": "skipped"}, {}, 3, "; nothing ran"),
        ({}, {}, 3, "no cases on gloo; nothing ran"),
        ({"a": "passed", "b": ""}, {}, 3, "; 1 did not finish"),
        ({"a": "passed"}, {"repeat": 2}, 3, "; 1 did not finish"),
        ({"a": "passed"}, {"stacks": "st"}, 3, "; 1 did not finish"),
        ({"a": "incomplete passed"}, {}, 0, "1 passed on gloo"),
        ({"a": "incomplete passed:2"}, {"repeat": 2}, 3, "; 1 did not finish"),
        ({"a": "lost", "b": "passed"}, {}, 3, "1 passed, 1 incomplete on gloo; 1 did not finish"),
        ({"a": "failed passed"}, {}, 1, "1 passed, 1 failed on gloo"),
        ({"a": "lost passed"}, {}, 0, "1 passed on gloo; a node was lost under 1 launch"),
        ({"a": "lost oom passed"}, {}, 0, "; a node was lost under 2 launches"),
        ({"a": "lost"}, {}, 3, "; 1 did not finish"),
        (PASSED_AND_SKIPPED, {"named_suites": ["a", "b"]}, 3, "; every case of b was skipped"),
        ({"a": "passed"}, {"named_suites": ["b"]}, 3, "; b has no case in the quick profile"),
        ({"a": "passed"}, {"named_suites": ["b"], "request": {"expression": "a"}}, 0, "on gloo"),
        ({"a": "passed", "huge": "skipped"}, {}, 0, "on gloo"),
        ({"a": "passed", "huge": "skipped"}, {"sized": True}, 3, "couldn't be met: why 1"),
        (PASSED_AND_SKIPPED, {"sized": True}, 0, "on gloo"),
        (
            PASSED_AND_SKIPPED,
            {"policy": Policy(required=["b"])},
            3,
            "b is required, and was skipped",
        ),
        (PASSED_AND_SKIPPED, {"policy": Policy(required=["a"])}, 0, "on gloo"),
        ({"a": "passed"}, {"policy": Policy(required=["misspelt"])}, 3, "required 'misspelt'"),
        ({"a": "passed"}, {"policy": Policy(required=["b"]), "narrowed": True}, 0, "on gloo"),
        ({"a": "failed"}, KNOWN, 0, "1 known failure on gloo"),
        ({"a": "failed", "b": "failed"}, KNOWN, 1, "1 failed, 1 known failure on gloo"),
        ({"a": "incomplete"}, KNOWN, 3, "1 incomplete on gloo; 1 did not finish"),
        ({"a": "passed"}, {"cut_short": "stopped"}, 3, "on gloo; stopped"),
        ({"a": "failed"}, {"cut_short": "stopped"}, 3, "1 failed on gloo; stopped"),
        ({"a": "passed"}, {"comparison": (0, "the same")}, 0, "on gloo; the same"),
        ({"a": "passed"}, {"comparison": (1, "1 regression")}, 1, "on gloo; 1 regression"),
        ({"a": "passed"}, {"comparison": (3, "1 missing")}, 3, "on gloo; 1 missing"),
        (
            {"a": ""},
            {"comparison": (1, "x"), "cut_short": "y"},
            3,
            "on gloo; x; y; 1 did not finish",
        ),
        (
            {"a": ""},
            {"comparison": (3, "x"), "cut_short": "y", "named_suites": ["b"]},
            3,
            "profile",
        ),
    ],
)
def test_exit_status_and_summary(statuses, fields, status, summary):
    found = verdict(statuses, **fields)
    assert (found.exit_status, found.status) == (status, ExitStatus(status).name.lower())
    assert found.summary.endswith(summary)
    assert bool(found.reasons) == bool(status)


def test_every_part_of_a_verdict():
    found = verdict({"a": "lost failed", "b": "skipped skipped:2", "c": "passed"}, "stopped")
    assert found.counts == {"passed": 1, "failed": 1, "skipped": 2, "incomplete": 0}
    assert found.reasons == ["1 failed", "stopped"]
    assert found.notes == ["why 1, under a on s, which was launched again"]
    assert found.not_tested == {"b": "why 1"}


@pytest.mark.parametrize(
    ("statuses", "flagged"),
    [("passed", True), ("failed passed:2", False), ("passed failed:2", False), ("skipped", False)],
)
def test_a_known_failure_that_always_passes_is_flagged(statuses, flagged):
    notes = verdict({"a": statuses, "b": "passed"}, **KNOWN).notes
    assert notes == ["a on s is listed as a known failure, and now passes"] * flagged


def test_what_is_required_is_found_by_its_suite_or_its_id():
    manifest = manifest_of(["n=1"], policy=Policy(required=["zero", "step[n=1]"]))
    found = replace(attempt("step[n=1]", "passed"), suite="zero")
    assert verdict_of(manifest, [found]).exit_status == 0


@pytest.mark.parametrize("nodes", [None, 3])
def test_a_launch_that_never_ran_gets_a_record(nodes):
    manifest = manifest_of("a", repeat=3)
    manifest.cases[0].update(suite="zero", params={"n": 1}, nodes=nodes)
    retried = replace(attempt("a", "lost:2", 2), retried=True)
    *_, second, third = reconciled(manifest, [attempt("a", "passed"), retried])
    fields = {"message": "planned, but not run", "repeat": 2}
    assert second == Attempt(
        "a", "zero", "s", 3, 2, nodes or 0, "gloo", "incomplete", {"n": 1}, **fields
    )
    assert third == replace(second, attempt=4, repeat=3)


@pytest.mark.parametrize(("before", "after"), [(0, 3), (1, 1), (3, 3)])
def test_a_late_gap_spoils_a_pass_and_leaves_a_failure(before, after):
    attempts = [replace(attempt("a", "lost"), retried=True), attempt("a", "failed")]
    found = with_gap(verdict_of_a_search(ExitStatus(before), "seen", attempts, ["why"]), "a gap")
    name = ExitStatus(after).name.lower()
    assert found == Verdict(name, after, "seen; a gap", {"failed": 1}, ["why", "a gap"])
    assert verdict_of_a_search(ExitStatus(before), "", []).status == ExitStatus(before).name.lower()


def test_a_warning_is_said_once_and_fails_nothing():
    manifest = manifest_of(["a"], repeat=2)
    launches = [replace(attempt("a", f"passed:{n}", n), warnings=["flat loss"]) for n in (1, 2)]
    found = verdict_of(manifest, launches)
    assert (found.exit_status, found.summary) == (0, "2 passed on gloo; 1 warning")
    assert found.notes == ["warning: a on s: flat loss"]
