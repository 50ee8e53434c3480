"""`Variations`: many checks in one case, so that a bug that fails one doesn't hide the others."""

from __future__ import annotations

import contextlib
import json
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from harness.rank.context import Rank
from harness.rank.outcome import Skipped, WrongResult

#: How long a rank that failed a variation waits for the others to come out of it.
PATIENCE_SECONDS = 30.0
#: After these no check can go on, and their own text is the diagnosis.
_FATAL = (dist.DistError, torch.cuda.OutOfMemoryError, MemoryError)


class VariationsRaised(RuntimeError):
    """Every variation that failed did so by an exception. The ranks' logs have the tracebacks."""


class FailedVariation(NamedTuple):
    number: int
    rank: int
    subject: str
    text: str
    raised: bool
    culprits: list[int]


class Variations:
    """A `with` block that goes on after a failed `attempt`, and fails on every rank as it ends.

    The message has a line for each subject that failed. All ranks make the same attempts in the
    same order. Findings travel through the store, since collectives are under test.
    """

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        store = dist.distributed_c10d._get_default_store()
        serial = store.add(f"rankcheck/variations/{rank.index}", 1)
        self._store = dist.PrefixStore(f"rankcheck/variations-{serial}", store)
        self._phases: list[str] = []
        self._attempts: Counter[str] = Counter()

    def __enter__(self) -> Variations:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        # A skip must not swallow what had already failed.
        if error is None or isinstance(error, Skipped):
            self._settle()

    @contextlib.contextmanager
    def attempt(self, subject: str, variation: str = "") -> Iterator[None]:
        """`subject` is what is checked, such as an operator, and `variation` is how."""
        number = len(self._phases)
        self._phases.append(f"{subject} {variation}".strip())
        self._attempts[subject] += 1
        self._rank.phase(self._phases[-1])
        try:
            yield
        except _FATAL:
            raise
        except Exception as error:
            self._report(number, subject, variation, error)
            # The others may be in a collective that this rank never reached.
            if not self._all_come_out_of(number):
                raise
        else:
            self._store.add(str(number), 1)

    def _report(self, number: int, subject: str, variation: str, error: Exception) -> None:
        text = " ".join(str(error).split())[:400].removeprefix(f"{subject}: ")
        raised = not isinstance(error, WrongResult)
        if raised:
            traceback.print_exception(error)
            text = f"rank {self._rank.index} raised {type(error).__name__}: {text}"
        text = f"with {variation}, {text}" if variation else text
        print(f"{subject}: {text}")
        culprits = getattr(error, "culprits", None) or []
        failed = FailedVariation(number, self._rank.index, subject, text, raised, culprits)
        self._store.append("failed", json.dumps(failed) + "\n")  # type: ignore[attr-defined]
        self._store.add("failures", 1)

    def _all_come_out_of(self, number: int) -> bool:
        deadline = time.monotonic() + PATIENCE_SECONDS
        done = self._store.add(str(number), 1)
        while done < self._rank.world_size and time.monotonic() < deadline:
            time.sleep(0.001)
            done = self._store.add(str(number), 0)
        return done == self._rank.world_size

    def _settle(self) -> None:
        self._rank.barrier()
        if not self._store.add("failures", 0):
            return
        lines = self._store.get("failed").decode().splitlines()
        failures = sorted(FailedVariation(*json.loads(line)) for line in lines)
        self._rank.barrier()  # The store ends with the rank that holds it.
        self._rank.phase(self._phases[failures[0].number])
        raise verdict(failures, self._attempts)


def verdict(failures: Sequence[FailedVariation], attempts: Counter[str]) -> Exception:
    """One line for each subject's wrong results, and one for its exceptions."""
    kinds = defaultdict(list)
    for failure in failures:
        kinds[failure.subject, failure.raised].append(failure)
    lines = []
    for (subject, _), alike in kinds.items():
        failed = len({failure.number for failure in alike})
        share = f" [{failed} of {attempts[subject]} variations]" if attempts[subject] > 1 else ""
        lines.append(f"{subject}: {alike[0].text}{share}")
    if all(failure.raised for failure in failures):
        return VariationsRaised("\n".join(lines))
    blamed = {tuple(failure.culprits) for failure in failures} - {()}
    return WrongResult("\n".join(lines), culprits=blamed.pop() if len(blamed) == 1 else [])
