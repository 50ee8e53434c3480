import io
import re

import pytest
from rich.console import Console

from harness.comparison.compare import compare
from harness.model.records import Metric
from harness.report.comparison import print_comparison
from tests.support.made_up_runs import attempt, write_run


def printed(run, **options):
    console = Console(file=io.StringIO(), width=40)
    print_comparison(compare(run), console, **options)
    return console.file.getvalue()


def test_the_table_keeps_whole_ids_and_has_no_colour_in_a_log(full_run):
    text = printed(full_run)
    assert re.search(r"zero\[ranks=4,stage=3,precision=bf16\] +step +260 ms +HANG +new fail", text)
    assert re.search(r"slower \+25% \(\+2\d\.\.\+2\d\)", text)
    assert re.search(r"nccl +2\.26\.2 +2\.27\.3", text)
    assert "\x1b" not in text


def test_a_big_run_shows_what_matters_and_counts_the_rest(tmp_path):
    attempts = [
        attempt(f"a[index={index}]", stack, "failed" if (index, stack) == (77, "new") else "passed")
        for index in range(100)
        for stack in ("old", "new")
    ]
    run = write_run(tmp_path, attempts)
    _, row, rest = printed(run).splitlines()
    assert row.startswith("a[index=77]")
    assert rest.startswith("99 more cases passed; ")
    assert len(printed(run, everything=True).splitlines()) == 101


def test_a_big_run_with_nothing_amiss_says_how_its_cases_ended(tmp_path):
    attempts = [attempt(f"a[n={n}]", "s", "skipped" if n < 2 else "passed") for n in range(47)]
    assert printed(write_run(tmp_path, attempts)).startswith("47 cases: 45 passed, 2 skipped; ")


def test_six_stacks_take_a_column_each_and_every_one_shows_what_differs(six_stacks):
    text = printed(six_stacks)
    assert max(len(line) for line in text.splitlines()) <= 150
    assert re.search(r"stage=1.*(20\d ms +){3}26\d ms \+\d\d% ", text)
    assert "stage=1,precision=bf16] on torch-2.9.0: slower +" in text
    assert re.search(r"torch +2.6.0 +2.11.0", text)


def test_known_failures_are_marked_whether_they_fail_or_pass(known_run):
    assert "EXCEPTION (known)" in printed(known_run)
    assert "passed (listed as a known failure)" in printed(known_run)


def test_markup_and_control_codes_are_not_obeyed(hostile_run):
    text = printed(hostile_run)
    assert "[/bold]" in text
    assert not re.search("[\x00\x1b]", text)


@pytest.mark.parametrize(("memory", "mentioned"), [(1500, True), (1001, False)])
def test_memory_that_grew_in_a_single_launch_is_mentioned(tmp_path, memory, mentioned):
    def launch(stack, peak):
        metrics = [Metric(0, "step", "s", 1.0), Metric(0, "peak_memory", "bytes", peak)]
        return attempt("a[n=1]", stack, metrics=metrics, exclusive=False)

    text = printed(write_run(tmp_path, [launch("old", 1000), launch("new", memory)]))
    assert ("peak_memory inconclusive +50%" in text) == ("inconclusive" in text) == mentioned
