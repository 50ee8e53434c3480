"""`harness.run`, with real ranks."""

import pytest

import harness
from harness.errors import UsageError

pytestmark = pytest.mark.slow

SUITE = """
from harness import suite

@suite(ranks=1, n=[1, 2, 3], word="a")
def mine(rank, n, word):
    rank.record("size", n)
    assert n == 1
"""


def test_it_takes_the_flags_of_run_and_returns_the_tables(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(SUITE)
    run = harness.run("mine.py", k="not n=3", p={"word": "b"}, tags={"job": 7}, exclusive=True)
    assert run.cases.set_index("case").status.to_dict() == {
        "mine[ranks=1,n=1,word=b]": "passed",
        "mine[ranks=1,n=2,word=b]": "failed",
    }
    assert (run.verdict["exit_status"], run.manifest.tags) == (1, ["job=7"])
    assert run.path.parent == tmp_path / "reports"
    assert "pytest" in run.stacks.packages[0]
    assert "FAILED" in capsys.readouterr().out


def test_misuse_raises(tmp_path):
    with pytest.raises(UsageError, match="--ranks"):
        harness.run("collectives", rnaks=2, out=tmp_path)
