import bz2
import gzip
import json
import re

import pytest

import harness
from harness.bandwidth import COLLECTIVES, IN_PLACE, bandwidths
from harness.comparison.compare import compare
from harness.errors import UsageError
from tests.support.made_up_runs import attempt, noisy, sweep, write_run
from tests.support.nccl_samples import SIZES, document, microseconds, table

CASE = "all_reduce[ranks=4,dtype=float32]"
LOG = "gpu-7:77:91 [0] NCCL INFO Launch mode Parallel"


@pytest.fixture
def load(tmp_path):
    def load(text, name="out.txt"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return harness.load(tmp_path / name)

    return load


def values(run, name="time"):
    rows = run.metrics[run.metrics.name == name]
    return dict(zip(rows["size"], rows.value, strict=True))


def expected(in_place=True):
    return pytest.approx({size: microseconds(size, in_place=in_place) / 1e6 for size in SIZES})


def prefixed(prefix):
    return "".join(prefix + line for line in table().splitlines(keepends=True))


@pytest.mark.parametrize("layout", ["2019", "2022", "2025", "per-iteration"])
@pytest.mark.parametrize("collective", [c for c in COLLECTIVES if c not in ("gather", "scatter")])
def test_every_layout_of_every_collective(load, layout, collective):
    run = load(table(collective, layout=layout))
    [only] = run.attempts
    assert (only.case, only.status) == (f"{collective}[ranks=4,dtype=float32]", "passed")
    assert values(run) == expected(collective in IN_PLACE)
    for size, busbw in values(run, "busbw").items():
        recomputed = bandwidths(collective, size, values(run)[size], only.ranks)[1]
        assert recomputed == pytest.approx(busbw, abs=0.02)


@pytest.mark.parametrize(
    "text",
    [
        prefixed("[1,0]<stdout>:"),
        prefixed("[prterun-gpu-7-55@1,0]<stdout>: "),
        prefixed(" 0: "),
        prefixed("gpu-7: "),
        prefixed("> "),
        prefixed("2026-01-02T03:04:05.678Z "),
        prefixed("\x1b[32m"),
        prefixed(f"{LOG}\n"),
        table().replace("      -1", f"      -1{LOG}\n"),
        table().replace("      -1", "      -1[1,0]<stdout>:"),
        table().replace("       0  ", f"       0{LOG}\n{LOG}\n  "),
        table(layout="2019").replace("sum", f"sum{LOG}\n"),
        table(layout="2019").replace("2e-07", "2e-07other:1:2 [3] NCCL INFO x\n"),
        "Is this normal?\n\n```\n" + table() + "```\n8 GPUs, and 2 of them are new.\n1 2 3 4\n",
        table().replace("\n", "\r\n").encode("utf-8-sig"),
        table().encode("utf-16"),
        table().replace(" ", "\xa0"),
        re.sub(r"(?m)^# (nThread|Using| Rank| size).*\n", "", table()),
        re.sub(r"(?m)^#  Rank  [23].*\n", "", table()),
        gzip.compress(table().encode()),
        bz2.compress(table().encode()),
        json.dumps(dict(reversed(json.loads(document()).items()))),
        json.dumps([{"note": {"by": "me"}, **json.loads(document())}]),
        'We ran {"nccl_version": 2} and got\n' + table(),
        document(),
        f"Ours:\n```json\n{json.dumps(json.loads(document()), indent=1, sort_keys=True)}\n```\n",
    ],
    ids=range(26),
)
def test_a_table_reads_the_same_however_it_was_saved(load, text):
    run = load(text)
    assert [(row.case, row.status) for row in run.attempts] == [(CASE, "passed")]
    assert values(run) == expected()


def test_the_first_layout_gave_milliseconds(load):
    run = load(
        "#  bytes  N  type  op  time  algbw  busbw  res  time  algbw  busbw  res\n"
        " 8000000  2000000  float  sum  1.000  8.00  12.00  1e-07  0.800  10.00  15.00  1e-07\n"
        " Out of bounds values : 0 OK\n"
    )
    assert (run.attempts[0].case, run.attempts[0].status) == (CASE, "passed")
    assert values(run) == pytest.approx({8000000: 0.0008})


@pytest.mark.parametrize("text", [table(), table(layout="per-iteration"), document()], ids=range(3))
def test_output_cut_anywhere_keeps_its_whole_rows_and_never_passes(load, text):
    end = re.search("[Oo]ut.of.bounds", text).start()
    kept = set()
    for cut in range(text.index("65536"), end, 7):
        run = load(text[:cut])
        [only] = run.attempts
        assert (only.status, run.verdict["exit_status"]) == ("incomplete", 3)
        times = {metric.size: metric.value for metric in only.metrics if metric.name == "time"}
        assert times == pytest.approx({size: microseconds(size) / 1e6 for size in times})
        kept.add(len(times))
    assert kept >= {1, 2, 3}


def test_a_garbled_row_is_left_out_and_reported(load):
    run = load(table().replace(f"{microseconds(SIZES[2]):.2f}", "9.00"))
    assert SIZES[2] not in values(run)
    assert run.attempts[0].status == "incomplete"


@pytest.mark.parametrize(
    ("text", "failure"),
    [
        (table(wrong=12), "wrong-result"),
        (table(wrong=12).partition("# Out")[0], "wrong-result"),
        (table(layout="2019").replace("0 OK", "2 FAILED"), "wrong-result"),
        (document(wrong=3.0), "wrong-result"),
        (table().partition("# Out")[0] + "gpu-7: Test NCCL failure x.cu:1 'oops'", "exception"),
        (table().partition("#  size")[0] + "gpu-7: Test timeout (5s) x.cu:1", "hang"),
        (table().replace("20.1", "20.1 FAILED"), "exception"),
        (table() + "mpirun noticed that process rank 1 exited on signal 11", "crash"),
        ("# nThread 1 nGpus 8\n# Using devices\nx: Test CUDA failure x.cu:1 'no'", "exception"),
    ],
    ids=range(9),
)
def test_failures(load, text, failure):
    [only] = load(text).attempts
    assert (only.status, only.failure) == ("failed", failure)


def test_an_ambiguous_table_is_settled_by_its_command_or_file_name_and_not_by_a_guess(load):
    text = table("all_to_all", checked=False)
    with pytest.raises(UsageError, match="all_gather or all_to_all"):
        load(text)
    assert load(text, "alltoall-8.log").attempts[0].case.startswith("all_to_all[")
    assert load(f"$ ./all_gather_perf -c 0\n{text}").attempts[0].case.startswith("all_gather[")


def test_a_misleading_file_name_does_not_outrank_the_figures(load):
    assert load(table(), "broadcast.log").attempts[0].case == CASE


def test_json_keeps_nccl_settings_and_no_secrets(load):
    run = load(document(["NCCL_ALGO=Tree", "HF_TOKEN=hunter2hunter2", "NCCL_X=hunter2hunter2"]))
    [node] = run.stacks_on_nodes
    assert node.settings == {"NCCL_ALGO": "Tree", "NCCL_X": "<redacted>"}
    assert node.versions == {"nccl": "2.28.9"}


def test_json_documents_in_one_file_are_launches(load):
    run = load(document()[:-200] + "\n" + document() + document())
    assert [row.status for row in run.attempts] == ["incomplete", "passed", "passed"]


@pytest.mark.parametrize(
    "text", ["", "hello", b"\x00\xff\x01", '{"a": 3}', '{"args": 3, "nccl_version" x']
)
def test_other_files_are_refused(load, text):
    with pytest.raises(UsageError, match="nccl-tests"):
        load(text)


def test_one_table_a_side_gives_ratios_and_no_verdict(load):
    comparison = compare(load(table(), "a"), load(table(slowdown=1.3), "b"))
    assert {change.verdict for change in comparison.changes} == {"inconclusive"}
    assert [change.ratio for change in comparison.changes] == pytest.approx([1.3] * 8, abs=0.01)


WIDE = [4**power for power in range(3, 15)]


@pytest.mark.parametrize(
    ("sizes", "slowdown", "verdicts"),
    [
        (SIZES, 10, "ssss"),
        (SIZES, 0.1, "ffff"),
        (SIZES, 2.2, "iiii"),
        (SIZES, 2.3, "ssss"),
        (SIZES[-1:], 10, "s"),
        (SIZES[-1:], 8, "i"),
        (WIDE, 1.6, "s" * 12),
        (WIDE, 1.4, "i" * 12),
        (WIDE, lambda size: 6 if size >= WIDE[-3] else 1, "i" * 9 + "sss"),
        (WIDE, lambda size: 4 if size >= WIDE[-5] else 1, "i" * 12),
        (WIDE, lambda size: 20 if size >= WIDE[-2] else 1, "i" * 12),
        (WIDE, lambda size: 20 if size in WIDE[4:9] else 1, "i" * 12),
    ],
)
def test_one_table_is_enough_where_noise_cannot_explain_it(load, sizes, slowdown, verdicts):
    old, new = load(table(sizes=sizes), "a"), load(table(sizes=sizes, slowdown=slowdown), "b")
    comparison = compare(old, new)
    assert "".join(c.verdict[0] for c in comparison.changes if c.metric == "time") == verdicts
    assert comparison.exit_status == int("s" in verdicts)
    assert compare(old, new, threshold=30).exit_status == 0


def died(*lines, **options):
    """A launch on two nodes that ends before its first row."""
    head = table(hosts=("gpu-7", "gpu-8"), **options).partition(f"{SIZES[0]:12}")[0]
    return head + "\n".join(lines) + "\n"


ECC = "gpu-8: Test CUDA failure common.cu:9 'uncorrectable ECC error encountered'"
VICTIM = "gpu-7: Test NCCL failure common.cu:5 'remote process exited or there was a network error'"


@pytest.mark.parametrize(
    ("lines", "cause", "culprits"),
    [
        ([ECC, " .. gpu-8 pid 73: Test failure all_reduce.cu:90"], "gpu-hardware", [3]),
        ([VICTIM, " .. gpu-7 pid 70: Test failure common.cu:7", ECC], "gpu-hardware", [2, 3]),
        ([VICTIM], "peer-lost", []),
        (["gpu-7: Test timeout (5s) common.cu:1"], "collective-timeout", []),
        (["srun: error: gpu-8: task 2: Segmentation fault"], "segfault", [2, 3]),
        (["gpu-8: Test CUDA failure common.cu:9 'a new error'"], "unknown", [2, 3]),
    ],
)
def test_a_launch_that_died_keeps_its_case_cause_and_node(load, lines, cause, culprits):
    good, bad = load(table(), "a"), load(died(*lines), "b")
    assert [(row.cause, row.culprits) for row in bad.attempts] == [(cause, culprits)]
    [change] = compare(good, bad).changes
    assert (change.case, change.verdict, change.fails) == (CASE, "new-failure", True)
    assert ("on gpu-8" in change.note) == bool(culprits)
    assert [(c.case, c.verdict) for c in compare(bad, good).changes] == [(CASE, "fixed")]


def test_a_launch_that_died_joins_only_the_case_that_it_can_be(load):
    named = died(ECC, layout="2025")
    run = load(table("broadcast") + table() + table(ranks=8) + died(ECC) + named)
    assert [row.case for row in run.attempts if row.status == "failed"] == [
        "nccl_tests[ranks=4]",
        CASE,
    ]


def test_a_failure_before_any_other_output_is_a_failed_launch(load):
    [only] = load(ECC).attempts
    assert (only.status, only.cause, only.message) == ("failed", "gpu-hardware", ECC)


def folder(path, texts):
    for name, text in texts.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def test_each_table_in_a_folder_is_a_launch(tmp_path):
    def write(name, centre):
        tables = [table(slowdown=slowdown) for slowdown in noisy(centre, 3)]
        rows = re.sub(r"(?m)^#.*\n", "", tables[0])
        files = {"1.out": tables[0], "2.out": tables[1], "more/3.out": tables[2]}
        return folder(tmp_path / name, files | {"rows.txt": rows, "4.out": ""})

    comparison = compare(write("a", 1), write("b", 1.3))
    assert {(c.verdict, c.launches) for c in comparison.changes} == {("slower", 3)}
    assert comparison.warnings == ["No nccl-tests table in 4.out."]


@pytest.mark.parametrize(
    "lost",
    [
        {"2.out.gz": gzip.compress(table().encode())[:40]},
        {"2.out": "Segmentation fault (core dumped)"},
    ],
)
def test_a_damaged_file_leaves_its_folder_incomplete(tmp_path, lost):
    files = {"1.out": table(), **lost}
    old, new = folder(tmp_path / "a", {"1.out": table()}), folder(tmp_path / "b", files)
    assert harness.load(new).verdict["status"] == "incomplete"
    assert compare(old, new).exit_status == 3


def test_other_folders_are_refused(tmp_path):
    with pytest.raises(UsageError, match=r"has no run\.json, and holds no nccl-tests table"):
        harness.load(folder(tmp_path / "notes", {"a.txt": "hello"}))
    write_run(tmp_path / "runs" / "one", [attempt(CASE, "s")])
    with pytest.raises(UsageError, match=r"Did you mean .*one"):
        compare(folder(tmp_path / "runs", {"a.log": table()}))


def test_versions_in_one_file_are_stacks_and_repeated_tables_are_launches(load):
    text = "".join(
        table(nccl=nccl, slowdown=slowdown)
        for nccl, centre in (("2.18.1", 1), ("2.19.3", 1.3))
        for slowdown in noisy(centre, 5)
    )
    comparison = compare(load(f"An unrelated log:\nNCCL version 2.14.3+cuda11.7\n{text}"))
    assert comparison.table.columns.tolist() == ["nccl-2.18.1", "nccl-2.19.3", "change"]
    assert (comparison.summary, comparison.exit_status) == ("1 regression", 1)


def test_a_cut_off_table_is_compared_as_far_as_it_goes(load):
    cut = table().partition(f"{SIZES[3]:12}")[0]
    comparison = compare(load(table(), "a"), load(cut, "b"))
    times = {
        change.size: change.verdict for change in comparison.changes if change.metric == "time"
    }
    assert list(times.values()) == ["inconclusive"] * 3 + ["missing"]
    assert comparison.exit_status == 3


def test_our_sweep_is_laid_over_theirs(load, tmp_path):
    ours = "all_reduce[ranks=4,dtype=float32,sizes=all]"
    times = {size: 2 * microseconds(size) / 1e6 for size in (8, *SIZES[:2])}
    attempts = [
        attempt(ours, "s", metrics=sweep("all_reduce", 4, times)),
        attempt("all_reduce[ranks=4,dtype=float16]", "s", metrics=sweep("all_reduce", 4, times)),
        attempt("zero[ranks=4]", "s"),
    ]
    run = write_run(tmp_path / "run", attempts)
    comparison = compare(load(table()), run)
    assert [(c.case, c.size, round(c.ratio, 3)) for c in comparison.changes] == [
        (ours, size, 2) for size in SIZES[:2]
    ]
    assert comparison.exit_status == compare(run, load(table())).exit_status == 0
    assert "nccl against gloo" in comparison.warnings[0]

    unmatched = compare(load(table(ranks=8)), run)
    assert unmatched.exit_status == 3
    assert "all_reduce[ranks=8,dtype=float32]" in unmatched.warnings[-1]


def test_our_overhead_at_small_sizes_is_no_regression(load, tmp_path):
    times = {size: 30 * microseconds(size) / 1e6 for size in (8, 16, 32)}
    ours = write_run(tmp_path / "run", [attempt(CASE, "s", metrics=sweep("all_reduce", 4, times))])
    theirs = load(table(sizes=list(times)))
    assert values(theirs, "busbw")[8] == 0
    assert compare(theirs, ours).exit_status == compare(ours, theirs).exit_status == 0
