"""A fault planted in a library fails the case for that layer, with a message that says how."""

import pytest

import harness
from tests.suites import layer_faults
from tests.support.cli import rankcheck

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    directory = tmp_path_factory.mktemp("planted")
    rankcheck("run", layer_faults.__file__, "--backend", "gloo", "--out", "run", cwd=directory)
    return harness.load(directory / "run").cases.set_index("fault")


@pytest.mark.parametrize("fault", layer_faults.FAULTS)
def test_the_fault_is_caught(cases, fault):
    assert cases.loc[fault, "status"] == "passed", cases.loc[fault, "message"]
