"""The report as JUnit XML: a suite for each stack, a test for each case."""

from __future__ import annotations

from collections import defaultdict
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from harness.comparison.changes import Change
from harness.comparison.sides import Outcome
from harness.model.vocabulary import CaseStatus
from harness.report.content import Content, Headline
from harness.report.text import change_in_words, failure_text, measure_name
from harness.text import one_line, printable

_TEXT_LIMIT = 20_000
_COUNTED = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def render_junit(content: Content) -> str:
    changes: dict[tuple[str, str], list[Change]] = defaultdict(list)
    for change in content.comparison.changes:
        changes[change.stack, change.case].append(change)
    root = Element("testsuites", name="rankcheck")
    for side in content.own_sides:
        suite = SubElement(root, "testsuite", name=one_line(side.stack))
        for case, outcome in side.outcomes.items():
            test = SubElement(
                suite,
                "testcase",
                classname=one_line(f"{side.stack}.{outcome.telling.suite}"),
                name=one_line(case, 1000),
                time=f"{sum(attempt.seconds for attempt in outcome.attempts):.3f}",
            )
            _add_outcome(
                test, outcome, changes[side.label, case], content.status != Headline.PASSED
            )
    # CI reads only tests, so a run that didn't pass must not look green for want of a red one.
    red = root.find(".//failure") is not None or root.find(".//error") is not None
    if content.own_status == Headline.UNFINISHED or (content.status != Headline.PASSED and not red):
        suite = SubElement(root, "testsuite", name="rankcheck")
        test = SubElement(suite, "testcase", classname="rankcheck", name="verdict", time="0")
        tag = "failure" if content.status == Headline.FAILED else "error"
        add_result(test, tag, content.status, content.summary, "\n".join(content.reasons))
    if content.notes:
        # On the last suite, and not as a test: a note changes no count.
        suite = root[-1] if len(root) else SubElement(root, "testsuite", name="rankcheck")
        SubElement(suite, "system-out").text = "\n".join(content.notes)
    return junit_text(root)


def junit_text(root: Element) -> str:
    """With the counts filled in."""
    for element in (*root, root):
        tests = element.findall(".//testcase")
        element.set("tests", str(len(tests)))
        for name, tag in _COUNTED.items():
            element.set(name, str(len(element.findall(f".//{tag}"))))
        element.set("time", f"{sum(float(test.attrib['time']) for test in tests):.3f}")
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'


def _add_outcome(test: Element, outcome: Outcome, changes: list[Change], strict: bool) -> None:
    attempt = outcome.telling
    remarks = list(attempt.labels)
    regressions = [
        f"{measure_name(change.measure)}: {change_in_words(change)} against {change.baseline}"
        for change in changes
        if change.fails and change.measure
    ]
    if outcome.failing and outcome.known is not None:
        message = f"known failure: {outcome.known}"
        add_result(test, "skipped", "known-failure", message, failure_text(outcome))
    elif outcome.failing:
        add_result(
            test,
            "failure",
            attempt.failure or CaseStatus.FAILED,
            attempt.message,
            failure_text(outcome),
        )
    elif regressions:
        add_result(test, "failure", "regression", regressions[0], "\n".join(regressions))
    elif outcome.status == CaseStatus.SKIPPED:
        if outcome.required:
            add_result(test, "error", "incomplete", f"required, but skipped: {attempt.message}")
        elif strict and any(change.untested for change in changes):
            add_result(
                test, "error", "missing", f"ran on the baseline, but skipped: {attempt.message}"
            )
        else:
            add_result(test, "skipped", "skipped", attempt.message)
    elif not outcome.passed:
        add_result(test, "error", "incomplete", attempt.message)
    if outcome.passed and outcome.known is not None:
        remarks.append(f"passes, but is listed as a known failure: {outcome.known}")
    if remarks:
        SubElement(test, "system-out").text = printable("\n".join(remarks))


def add_result(test: Element, tag: str, kind: str, message: str, text: str = "") -> None:
    element = SubElement(test, tag, type=one_line(kind), message=one_line(message, 1000))
    element.text = printable(text[:_TEXT_LIMIT])
