"""`rankcheck history` and `harness.load`, on folders of invented nights."""

import json
import os
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from typer.testing import CliRunner

import harness
from harness.cli.app import app
from harness.comparison.history import digest
from harness.comparison.history.history import History
from harness.comparison.history.latest import has_recovered, with_leaps
from harness.comparison.history.outcomes import turns_of
from harness.comparison.history.shifts import Fit, find_shifts
from harness.diagnosis.known_bugs import known_bugs
from harness.errors import UsageError
from harness.model.records import KnownFailure, Metric, Policy
from tests.support.made_up_histories import started, write_night
from tests.support.made_up_runs import attempt, noisy, timed

CASE, OTHER = "a[n=1]", "b[n=1]"
UNFIXED = next(name for name, bug in known_bugs().items() if not bug.fixed)
STEP = [1.0] * 8 + [1.3] * 5


def nights_of(folder, levels, *, launches=1, cases=(CASE,), name="step", unit="s", fields=None):
    """`cases` follow `levels`, with 1% noise, and OTHER is steady. `fields` is given the night."""
    for night, level in enumerate(levels):
        attempts = timed(OTHER, "s", noisy(1, launches, -night - 1))
        for number, case in enumerate(cases if level else ()):
            attempts += timed(case, "s", noisy(level, launches, 100 * number + night), name, unit)
        write_night(folder, night, attempts, **fields(night) if fields else {})
    return folder


def outcomes_of(folder, letters, **fields):
    """A word for each night and a letter for each launch: passed, failed, skipped, incomplete."""
    words = {"p": "passed", "f": "failed", "s": "skipped", "i": "incomplete"}
    for night, word in enumerate(letters.split()):
        attempts = [attempt(CASE, "s", words[letter]) for letter in word.strip("-")]
        write_night(folder, night, [*attempts, attempt(OTHER, "s")], **fields)
    return folder


def turns(history):
    return [(turn.verdict, turn.run, turn.fails) for turn in history.changes]


def command(*arguments):
    return CliRunner().invoke(app, ["history", *map(str, arguments)], catch_exceptions=False)


def test_a_step_is_placed_with_what_changed_just_then(tmp_path):
    def fields(night):
        packages = {"tokenizers": "0.21" if night < 8 else "0.22", "tqdm": str(night > 2)}
        return {"node": {"packages": packages}, "commit": "ab"[night >= 8] * 40}

    finished = command(nights_of(tmp_path, STEP, fields=fields), "--json")
    printed = json.loads(finished.stdout)
    [change] = printed["changes"]
    assert finished.exit_code == printed["exit_status"] == 1
    assert (change["case"], change["metric"], change["run"]) == (CASE, "step", "night-8")
    assert [change[key] for key in ("before", "after", "ratio")] == pytest.approx(
        [1, 1.3, 1.3], 0.02
    )
    assert [(item["name"], item["after"]) for item in change["differences"]] == [
        ("commit", "b" * 40),
        ("tokenizers", "0.22"),
    ]
    assert Path(printed["page"]) == tmp_path / "history.html"
    text = command(tmp_path, "--junit", tmp_path / "junit.xml").stdout
    assert "tokenizers: 0.21 to 0.22" in text
    assert text.splitlines()[-1] == "FAILED: 1 case slower in night-12; 1 change over 13 runs"
    red = ElementTree.parse(tmp_path / "junit.xml").findall(".//testcase[failure]")
    assert [test.get("name") for test in red] == [CASE]


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        ([1] * 12, []),
        ([1] * 8 + [1.03] * 8, []),
        ([1] * 6 + [2] + [1] * 5, []),
        ([1] * 8 + [2], []),
        ([1] * 8 + [2] * 2, [("slower", "night-8", True)]),
        ([1] * 8 + [0.7] * 4, [("faster", "night-8", False)]),
        ([*STEP, 1], [("slower", "night-8", False)]),
        ([*STEP, 1.15], [("slower", "night-8", True)]),
        ([*STEP, 1, 1, 1], [("slower", "night-8", False), ("faster", "night-13", False)]),
        (STEP + [1.15] * 5, [("slower", "night-8", True), ("faster", "night-13", False)]),
        ([*STEP, None], [("slower", "night-8", False)]),
        ([1] * 6 + [None] * 2 + [1.3] * 4, [("slower", "night-8", True)]),
    ],
)
def test_which_timings_stand_in_a_regression(tmp_path, levels, expected):
    history = History([nights_of(tmp_path, levels)])
    assert turns(history) == expected
    assert history.exit_status == any(fails for *_, fails in expected)


def test_seven_nights_that_are_each_a_little_slower(tmp_path):
    [turn] = History([nights_of(tmp_path, [1.035**night for night in range(7)])]).changes
    assert turn.fails and turn.until == "night-6"
    assert turn.ratio == pytest.approx(1.035**6, 0.05)


@pytest.mark.parametrize(
    ("levels", "launches", "expected"),
    [
        ([1] * 8 + [2], 3, [("slower", "night-8", True)]),
        ([1] * 8 + [2], 2, []),
        ([1] * 8 + [2] + [1] * 7 + [2], 3, []),
    ],
)
def test_one_night_is_enough_if_repeated_and_unheard_of(tmp_path, levels, launches, expected):
    history = History([nights_of(tmp_path, levels, launches=launches)])
    assert turns(history) == expected
    assert any("far above its level" in note for note in history.notes) == (not expected)


@pytest.mark.parametrize(("slow", "upgraded", "fails"), [(1, 0, 0), (1, 1, 1), (3, 0, 1)])
def test_a_slow_night_is_the_machine_unless_it_lasts_or_follows_an_upgrade(
    tmp_path, slow, upgraded, fails
):
    def fields(night):
        return {"node": {"versions": {"torch": str(upgraded and night >= 10)}}} if upgraded else {}

    cases = [f"a[n={n}]" for n in range(12)]
    levels = [1] * 10 + [1.5] * slow
    history = History([nights_of(tmp_path, levels, launches=3, cases=cases, fields=fields)])
    assert turns(history) == [("slower", "night-10", True)] * 12 * fails
    assert fails or "put down to the machine" in history.notes[0]


def test_a_rate_regresses_by_falling_and_memory_has_its_own_threshold(tmp_path):
    rate = nights_of(tmp_path / "rate", [100] * 8 + [50] * 4, name="speed", unit="items/s")
    [turn] = History([rate]).changes
    assert (turn.verdict, turn.fails, turn.unit) == ("slower", True, "items/s")
    assert (turn.before, turn.after, turn.ratio) == pytest.approx((100, 50, 0.5), 0.02)
    lenient = {"policy": Policy(memory_threshold=0.5)}
    memory = nights_of(tmp_path / "memory", STEP, name="peak", unit="MiB", fields=lambda _: lenient)
    assert History([memory]).changes == []
    assert History([memory], threshold=0.2).changes[0].after == pytest.approx(1.3 * 2**20, 0.02)
    assert History([rate], threshold=1.5).changes == []


@pytest.mark.parametrize(
    ("accept", "fails"),
    [
        ("night-7", True),
        ("night-8", False),
        ("night-12", False),
        ("night-8:n=1", False),
        ("night-8:demo", False),
        ("night-8:n=2", True),
        ("{}/night-9", False),
        ("gone", True),
    ],
)
def test_accepting(tmp_path, accept, fails):
    history = History([nights_of(tmp_path, STEP)], accept=[accept.format(tmp_path)])
    assert (history.exit_status, history.changes[0].standing) == (fails, True)
    assert bool(history.warnings) == (accept == "gone")


def test_what_comes_after_an_acceptance_is_a_regression_again(tmp_path):
    twice = History([nights_of(tmp_path / "steps", STEP + [2] * 4)], accept=["night-12"])
    assert [turn.fails for turn in twice.changes] == [False, True]
    creep = nights_of(tmp_path / "creep", [1] * 6 + [1.02**night for night in range(15)])
    statuses = [History([creep], accept=[f"night-{n}"]).exit_status for n in (12, 15, 17)]
    assert statuses == [1, 1, 0]


@pytest.mark.parametrize(
    ("letters", "expected"),
    [
        ("p p p f", [("new-failure", "night-3", True)]),
        ("p f", [("new-failure", "night-1", True)]),
        ("p p f f s i", [("new-failure", "night-2", True)]),
        ("p p f -", [("new-failure", "night-2", False)]),
        ("p p f f p", [("new-failure", "night-2", False), ("fixed", "night-4", False)]),
        ("pp pp pf", [("flaky", "night-2", True)]),
        ("p p p p p p f p f p p f p", [("flaky", "night-6", True)]),
        ("f f f", []),
        ("f f p", [("fixed", "night-2", False)]),
        ("- f", [("new-failure", "night-1", True)]),
        ("- - p", []),
    ],
)
def test_turning_failing_flaky_or_fixed(tmp_path, letters, expected):
    assert turns(History([outcomes_of(tmp_path, letters)])) == expected


@pytest.mark.parametrize(
    ("letters", "expected"),
    [
        ("p" * 30 + "fpf" + "p" * 60, [(0, "passed"), (30, "flaky"), (33, "passed")]),
        (
            "p" * 9 + "f" + "p" * 40 + "ff",
            [(0, "passed"), (9, "failed"), (10, "passed"), (50, "failed")],
        ),
        ("p" * 9 + "fpfpf" + "f" * 30, [(0, "passed"), (9, "flaky"), (13, "failed")]),
        ("pfpf", [(0, "passed"), (1, "flaky")]),
    ],
)
def test_where_a_spell_of_flakiness_ends(letters, expected):
    failed = np.array([int(letter == "f") for letter in letters])
    assert turns_of(failed, 1 - failed) == expected


def test_a_failing_turn_is_told_with_what_changed_since_the_run_before(tmp_path):
    for night, word in enumerate(["passed", "passed", "failed passed passed passed"]):
        attempts = [attempt(CASE, "s", status) for status in word.split()]
        write_night(tmp_path, night, attempts, node={"versions": {"torch": f"2.{night}"}})
    history = History([tmp_path])
    (turn,), (trend,) = history.changes, history.trends
    assert (turn.case, turn.stack) == (trend.case, trend.stack) == (CASE, "s")
    assert [(item.before, item.after) for item in turn.differences] == [("2.1", "2.2")]
    assert (trend.conditions, trend.runs, trend.current) == ("gloo", [0, 1, 2], True)
    assert list(trend.values) == [0, 0, 0.25]


def test_a_step_in_a_sweep_is_told_with_its_size_and_levels(tmp_path):
    for night, level in enumerate(STEP):
        metrics = [Metric(0, "time", "s", noisy(2 * level, 1, night)[0], size=64)]
        policy = Policy(memory_threshold=0.5)
        write_night(tmp_path, night, [attempt(CASE, "s", metrics=metrics)], policy=policy)
    history = History([tmp_path], accept=["night-12", "gone:a:b"])
    (turn,), trend = history.changes, history.trends[0]
    assert (turn.size, turn.until, turn.accepted) == (64, None, "--accept night-12")
    assert (trend.stack, trend.conditions) == ("s", history.latest.conditions)
    assert trend.levels == pytest.approx([2 * level for level in STEP], 0.02)
    assert history.warnings[0].startswith("--accept: ") and "run 'gone'" in history.warnings[0]
    assert history.notes == []


def test_a_known_failure_holds_for_its_stack_as_it_is_now_named_and_for_every_launch(tmp_path):
    def fails(name, stack, *bugs):
        policy = Policy(known_failures=[KnownFailure("n=1", "upstream", [stack], UNFIXED)])
        failures = [attempt(CASE, "before", "failed", bugs=own) for own in bugs]
        for night, attempts in enumerate([[attempt(CASE, "before")], failures]):
            write_night(tmp_path / name, night, attempts)
        write_night(tmp_path / name, 2, [attempt(CASE, "now", "incomplete")], policy=policy)
        return History([tmp_path / name]).exit_status

    assert fails("now", "now", [UNFIXED]) == 0
    assert fails("before", "before", [UNFIXED]) == fails("some", "now", [UNFIXED], []) == 1


def test_the_more_series_there_are_the_more_a_change_must_stand_out(tmp_path, monkeypatch):
    asked = []

    def finding(table, tests, upgrades):
        asked.append(tests)
        return find_shifts(table, tests, upgrades)

    monkeypatch.setattr("harness.comparison.history.history.find_shifts", finding)
    for name, levels in {"both": [1] * 5, "one": [1] * 4 + [None] * 2, "none": [1]}.items():
        History([nights_of(tmp_path / name, levels)])
    assert asked == [2, 1, 1]


@pytest.mark.parametrize(
    ("earlier", "last", "slow_night", "leaps"),
    [(0, 0.61, 0, True), (0, 0.59, 0, False), (0, 0.81, 0.1, True), (0.6, 0.89, 0, False)],
)
def test_a_leap_is_six_sigmas_beyond_the_machine_and_half_again_the_record(
    earlier, last, slow_night, leaps
):
    table = 5 + np.array([[0, 0, earlier, last]])
    (fit,) = with_leaps(table, [Fit([], np.full(4, 5.0), 0.1)], [True], slow_night)
    assert (len(fit.shifts), fit.sigma) == (leaps, 0.1)


@pytest.mark.parametrize(("last", "recovered"), [(0.69, True), (0.71, False)])
def test_a_recovery_is_three_sigmas_under_the_latest_level(last, recovered):
    assert has_recovered(np.array([0, last]), Fit([], np.array([0, 1]), 0.1), 0.9) == recovered


def test_a_known_or_accepted_failure_does_not_fail(tmp_path):
    policy = Policy(known_failures=[KnownFailure("n=1", "upstream")])
    [turn] = History([outcomes_of(tmp_path / "known", "p p f", policy=policy)]).changes
    assert (turn.standing, turn.accepted) == (True, "known failure: upstream")
    folder = outcomes_of(tmp_path / "new", "p p f f")
    assert [History([folder], accept=[f"night-{n}"]).exit_status for n in (1, 2)] == [1, 0]


@pytest.mark.parametrize(
    ("earlier", "policy", "fails"),
    [
        ("skipped", Policy(), False),
        ("skipped", Policy(strict=True), True),
        ("passed", Policy(), True),
        ("passed", Policy(known_failures=[KnownFailure("n=1", "upstream", bug=UNFIXED)]), False),
        ("passed", Policy(known_failures=[KnownFailure("n=1", "upstream", bug="other")]), True),
    ],
)
def test_a_known_bug_is_excused_as_in_a_comparison(tmp_path, earlier, policy, fails):
    write_night(tmp_path, 0, [attempt(CASE, "s", earlier)])
    write_night(tmp_path, 1, [attempt(CASE, "s", "failed", bugs=[UNFIXED])], policy=policy)
    assert turns(History([tmp_path])) == [("new-failure", "night-1", fails)]


@pytest.mark.parametrize("unlike", [{"profile": "bench"}, {"backend": "nccl"}])
def test_only_like_is_set_beside_like(tmp_path, unlike):
    assert (
        History(
            [nights_of(tmp_path / "a", STEP, fields=lambda n: unlike if n >= 8 else {})]
        ).changes
        == []
    )
    earlier = nights_of(tmp_path / "b", [*STEP, 1.3], fields=lambda n: unlike if n == 13 else {})
    assert turns(History([earlier])) == [("slower", "night-8", False)]


def test_a_night_that_timed_nothing_clears_no_regression(tmp_path):
    for night, level in enumerate(STEP):
        write_night(tmp_path, night, timed(CASE, "s", noisy(level, 1, night), exclusive=False))
    write_night(tmp_path, 13, [attempt(CASE, "s", "incomplete")], verdict=None)
    history = History([tmp_path])
    assert turns(history) == [("slower", "night-8", True)]
    assert "night-13 has no verdict" in history.warnings[0]


def test_stacks_have_their_own_series_and_a_renamed_only_stack_keeps_its(tmp_path):
    for night, level in enumerate(STEP):
        slowed = noisy(level, 1, night)
        both = timed(CASE, "old", noisy(1, 1, night)) + timed(CASE, "new", slowed)
        write_night(tmp_path / "two", night, both)
        write_night(tmp_path / "one", night, timed(CASE, "new" if night >= 8 else "old", slowed))
    for folder in ("two", "one"):
        [turn] = History([tmp_path / folder]).changes
        assert (turn.stack, turn.run, turn.fails) == ("new", "night-8", True)


def test_links_copies_and_damage_in_the_folder(tmp_path):
    nights_of(tmp_path, STEP)
    (tmp_path / "latest").symlink_to("night-12")
    shutil.copytree(tmp_path / "night-3", tmp_path / "spare")
    (tmp_path / "night-1/run.json").write_text("{")
    (tmp_path / "night-2/cases.jsonl").write_text("not JSON\n")
    with open(tmp_path / "night-4/cases.jsonl", "a") as journal:
        journal.write('{"case": "cut o')
    history = History([tmp_path, tmp_path / "night-5"])
    assert list(history.places) == [f"night-{n}" for n in (0, *range(3, 13))]
    assert turns(history) == [("slower", "night-8", True)]
    assert ["damaged" in warning for warning in history.warnings] == [True, True]


def test_no_runs_is_misuse(tmp_path):
    with pytest.raises(UsageError, match="there is no run in"):
        History([tmp_path])
    with pytest.raises(UsageError, match="does not exist"):
        History([tmp_path / "nihgts"])


def test_runs_of_the_first_release():
    run = Path(__file__).parents[2] / "session/first_release/run"
    history = History([run])
    assert (history.changes, len(history.trends) > 0) == ([], True)


def test_a_saved_digest_serves_a_copy_and_never_other_results(tmp_path, monkeypatch):
    monkeypatch.setattr(digest, "_WORTH_CACHING", 0)
    run = write_night(tmp_path, 0, timed(CASE, "s", [2.0]))
    digest.leave_digest(run)
    journal = run / "cases.jsonl"
    os.utime(journal, (0, 0))
    with monkeypatch.context() as patch:
        patch.delattr(digest, "_read")
        assert digest.digest_of(run).cases == [["s", CASE, 0, 1]]
    journal.write_text(journal.read_text().replace("passed", "failed"))
    assert digest.digest_of(run).cases == [("s", CASE, 1, 0)]


def test_a_digest_combines_ranks_as_a_comparison_does(tmp_path):
    metrics = [
        Metric(rank, name, unit, value * (1 + rank), size=size)
        for rank in (0, 1)
        for name, unit, value, size in [
            ("step", "ms", 100, None), ("time", "s", 2, 64), ("peak", "bytes", 8, None),
            ("speed", "it/s", 4, None), ("loss", "", 1, None), ("odd", "s", float("nan"), None),
        ]
    ]  # fmt: skip
    history = History([write_night(tmp_path, 0, [attempt(CASE, "s", metrics=metrics)])])
    values = {t.measure.name: t.values[0] for t in history.trends if t.measure}
    assert values == pytest.approx({"step": 0.2, "time": 3, "peak": 16, "speed": 4}, 1e-5)


def test_loading_many_runs_adds_the_run_and_its_time(tmp_path):
    nights_of(tmp_path, [1] * 11)
    for runs in (harness.load(tmp_path), harness.load(sorted(tmp_path.iterdir()))):
        for table in (runs.cases, runs.ranks, runs.metrics, runs.stacks):
            assert list(table.columns[:2]) == ["run", "timestamp"]
        assert list(runs.stacks.run) == [f"night-{n}" for n in range(11)]
        assert runs.metrics.timestamp.iloc[-1].isoformat() == started(10)
    assert "run" not in harness.load(tmp_path / "night-0").cases
