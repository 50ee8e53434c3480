"""Users' own launch lines, on nodes that have none of their files."""

import pytest

import harness
from tests.support.cluster_runs import GLOO, project

pytestmark = [pytest.mark.slow, pytest.mark.thorough]

DEEPSPEED = """#!/bin/sh
printf 'a slots=2\\nb slots=2\\n' > hostfile
deepspeed --hostfile hostfile --no_ssh --node_rank $NODE_RANK \\
    --master_addr $MASTER_ADDR --master_port $MASTER_PORT script.py
"""


@pytest.mark.parametrize(
    "line",
    [
        "-- torchrun --nnodes 2 --nproc-per-node 2 -m script",
        "--nnodes 2 --nproc-per-node 2 -m script",
        "--nodes 2 -- ./run.sh",
    ],
)
def test_a_line_runs_once_on_each_node(cluster, line):
    folder = project(cluster.head)
    script = folder.here / "script.py"
    script.write_text(
        script.read_text().replace("sys.argv[1:]", "()").replace("os.environ[name]", "0")
    )
    (folder.here / "run.sh").write_text(DEEPSPEED)
    (folder.here / "run.sh").chmod(0o755)
    words = "exec", *GLOO, "--out", "out", *line.split()
    finished = cluster.head.rankcheck(*words, cwd=folder.there)
    assert finished.status == 0, finished.output
    assert finished.output.count('"sum": 10.0') == 4
    (attempt,) = harness.load(folder.here / "out").attempts
    assert (attempt.ranks, attempt.nodes, attempt.warnings) == (4, 2, [])
    assert len({rank.host for rank in attempt.rank_results}) == 2
    assert cluster.leftovers() == []
