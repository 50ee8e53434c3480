"""Each fault between two healthy cases, in the same ranks."""

import zlib

import as_suite
import planted

from harness import suite

LEFT_BEHIND = []


# Cases share ranks only if their timeouts are equal, so this gives each fault ranks of its own.
@suite(
    ranks=4,
    fault=["none"],
    step=["before", "fault", "after"],
    needs=as_suite.needs,
    timeout=lambda fault: 900 + zlib.crc32(fault.encode()) / 2**32,
)
@suite.options(start="reuse")
def run(rank, fault, step):
    print("this is", step)
    assert not (rank.scratch / f"used-by-{rank.index}").exists()
    (rank.scratch / f"used-by-{rank.index}").touch()
    if step != "fault":
        rank.record(step, 1)
        LEFT_BEHIND.append(step)
        planted.reduce()
    elif fault == "needs_company":
        assert not (LEFT_BEHIND and rank.index == 2), "state from another case"
    elif fault == "skips":
        rank.skip("not here")
    else:
        as_suite.run(rank, fault)
