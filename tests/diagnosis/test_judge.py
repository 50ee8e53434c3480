"""`python -m tests.diagnosis.test_judge` prints the present verdicts, to be read before saving."""

from pathlib import Path

import pytest

from harness.diagnosis.faults import fault_of
from harness.diagnosis.judge import judge, undiagnosed
from harness.model.evidence import LaunchEvidence, Obstacle, Raised, Stopped
from harness.model.orders import Task, Turn
from harness.model.specs import Case, Stack
from tests.diagnosis.scenarios import KEY_ERROR, SCENARIOS, left, raising, ran, rank

BLOCKS = Path(__file__).with_name("verdicts.txt").read_text().strip().split("\n\n")
EXPECTED = {block.partition("\n")[0]: block for block in BLOCKS}


def launch(result, **fields):
    return LaunchEvidence(
        Task(Case("c", "s", "f", "f", 3), ()), Turn(Stack()), "gloo", result, **fields
    )


def spelled(name):
    found = judge(launch(SCENARIOS[name]))
    head = found.status, found.failure, found.cause, found.phase
    # Advice has tests of its own. Here it matters only whose it is.
    own = found.cause.live_advice if found.cause else []
    advice = (
        "usual"
        if found.next == own
        else "usual and more"
        if found.next[: len(own)] == own
        else "special"
    )
    facts = f"{' '.join(map(str, head))} {found.culprits} {found.culprit_nodes}; {advice} advice"
    lines = [
        facts,
        f"error: {found.error}" * (found.error is not None),
        found.message,
        *found.details,
    ]
    return "\n  ".join([name, *filter(None, lines)])


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_whole_verdict(name):
    assert spelled(name) == EXPECTED[name]


def test_every_failure_says_what_to_try():
    verdicts = [judge(launch(result)) for result in SCENARIOS.values()]
    assert [found.message for found in verdicts if found.failure and not found.next] == []


def test_memory_that_ran_out_under_several_cases_fails_none_yet():
    stopped = Stopped(Obstacle.NODE_OUT_OF_MEMORY, "")
    assert judge(launch(stopped, retried=True)).status == "incomplete"


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (ran(left(0), raising(1, KEY_ERROR)), ("failed", "exception", "unknown")),
        (ran(left(0), rank(1, exit_code=-11)), ("failed", "crash", "unknown")),
        (ran(left(0), left(1)), ("incomplete", None, None)),
        (Stopped(Obstacle.EXCLUDED, ""), ("incomplete", None, None)),
    ],
)
def test_what_could_not_be_diagnosed_never_passes(result, expected):
    found = undiagnosed(launch(result), ZeroDivisionError())
    assert (found.status, found.failure, found.cause) == expected
    assert "ZeroDivisionError" in found.message


def test_an_exception_without_a_message_is_told_by_its_function():
    def told(message):
        return fault_of(raising(0, Raised("AssertionError", message, function="shard"))).what

    assert told("") == "raised AssertionError (in shard)"
    assert told("uneven") == "raised AssertionError: uneven"


if __name__ == "__main__":
    print("\n\n".join(map(spelled, SCENARIOS)))
