"""Reads a Python traceback, or faulthandler's stack, out of interleaved lines."""

from __future__ import annotations

import re
from dataclasses import dataclass
from itertools import islice

from harness.diagnosis.log_lines import Line, continues
from harness.diagnosis.phrases import Match, Page
from harness.diagnosis.signatures import COMPILER_LOG, SURVIVED

LOOK_BACK = 200
_MOST_ROWS = 1500
_FRAME = re.compile(
    r'File "(?P<file>[^"]{1,400})", line (?P<line>\d+),? in (?P<function>[\w<>.]+)'
    r"|(?P<rich_file>\S{1,400}\.py):(?P<rich_line>\d+) in (?P<rich_function>[\w<>.]+)"
)
_WARNING = re.compile(rf"\b(?:WARNING|DEBUG)\b|^\[?W\d{{4}} |{COMPILER_LOG}")
_TOP = re.compile(r" in (?:<module>|_run_module_as_main|_bootstrap|_wrap)$")
_PROGRESS_BAR = re.compile(r"^.{0,80}\d%\|[^\]]{0,300}\]")
_RAY_RELAY = re.compile(r"ray\.exceptions\.\w+(?:\([\w.]+\))?: .{0,80}ray::")
_DIGITS = re.compile(r"\d")
_LIBRARY = re.compile(r"-packages/|/lib/python\d|^<|/bin/\w+$|/harness/rank/")
_TYPE = r"(?:\w{1,60}\.){0,12}_?[A-Z]\w{0,60}(?:Error|Exception|Interrupt|Exit|Iteration|Expired)"
_EXCEPTION = re.compile(
    rf"(?:{_TYPE}|Exception)(?::|$)|(?:(?:\w+\.)+[A-Z]\w+|(?:[A-Z][a-z]+){{2,}}):(?: |$)"
    r"|(?:\w+\.)+[A-Z]\w+$"
)
_JOINED_EXCEPTION = re.compile(rf"(?<!except )(?<=\s){_TYPE}: ")
_IGNORED = re.compile(
    r"Exception ignored|--- Logging error"
    r"|\b(?:ignoring|handled|caught) (?:\w+ ){0,2}(?:error|exception)\b",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Raised:
    message: str  # with its type
    line: Line  # the last of the traceback
    more: str = ""  # what may be the rest of the message
    where: str = ""
    source: str = ""  # the line of code that raised it
    rows: int = 0  # from the start of the traceback
    context: str = ""  # the text around it that may say whose it is
    handled: bool = False  # the text around it says that the program went on
    traced: bool = True  # False for an exception's name alone, which any program may print
    uncaught: bool = False  # it reached the top of its process
    replaced: bool = False  # its handler raised another


def read_traceback(page: Page, row: int, start: Match) -> Raised | None:
    """The exception that ends the traceback which begins at `start`."""
    lines = islice(page.following(row, start.part, _MOST_ROWS), _MOST_ROWS)
    # A logger may put the same lead, but for its digits, before every line.
    lead = page.messages(row)[start.part - 1] if start.part else Line("")
    lead_shape = _DIGITS.sub("0", lead.text) if len(lead.text) < 200 else ""
    context = _introduction(page, row, start, lead)
    frames: list[str] = []
    relay, source, framed = None, "", False
    for end, line in lines:
        text = line.text
        led = lead_shape and _DIGITS.sub("0", text[: len(lead_shape)]) == lead_shape
        if led and _same_writer(line, lead):
            text = text[len(lead_shape) :].strip()
        elif not _same_writer(line, start.line):
            continue
        if "Traceback (most recent" in text:
            return relay
        if _RAY_RELAY.match(text):  # the worker's own traceback follows, without a header
            context = text[:2000]
            relay = Raised(context, line, rows=end - row, context=context)
            continue
        text = _PROGRESS_BAR.sub("", text)
        exception = _EXCEPTION.match(text)
        if frame := _FRAME.match(text):
            frames.append(_place(frame))
            exception = _JOINED_EXCEPTION.search(text)
        elif framed and not exception:
            source = text
        framed = frame is not None
        if not exception or re.match(r"[\w.]+Warning\b", exception[0]):
            continue
        message = text[exception.start() :][:2000]
        after = [other for _, other in islice(lines, 12) if other.text]
        own = [other for other in after if _same_writer(other, line)]
        return Raised(
            message=message,
            line=line,
            more=_rest(line, after),
            where=innermost(frames),
            source=source,
            rows=end - row,
            context=context,
            handled=_handled(page, row, start, own) or bool(led and _WARNING.search(lead.text)),
            # torch puts [rankN] before the lines of an uncaught exception, and not before a print.
            uncaught=line.rank is not None or bool(frames and _TOP.search(frames[0])),
            replaced=any("During handling of the" in other.text for other in own[:3]),
        )
    if relay or not page.last:
        return relay  # or else its end may be in the next page
    warned = bool(_WARNING.search(lead.text[:200]))
    return Raised(start.line.text, start.line, "", innermost(frames), handled=warned, traced=False)


def _introduction(page: Page, row: int, start: Match, lead: Line) -> str:
    """What comes before a traceback that a launcher prints on behalf of a rank."""
    earlier = [
        line.text[-300:]
        for above in range(max(0, row - 3), row)
        for line in page.messages(above)[-1:]
        if _same_writer(line, start.line)
    ]
    if lead.text.startswith("traceback"):  # a row of torchrun's table
        return " ".join(earlier)
    return lead.text[-300:] or "".join(text for text in earlier[-1:] if "-- Process" in text)


def find_header(page: Page, row: int, exception: Match) -> tuple[int, Match] | None:
    """The start of the nearest traceback by the same writer, above an exception."""
    for earlier in range(row, max(0, row - LOOK_BACK) - 1, -1):
        if b"traceback(mostrecent" in page.squeezed_lines[earlier]:
            end = exception.part if earlier == row else None
            for part, line in [*enumerate(page.messages(earlier)[:LOOK_BACK][:end])][::-1]:
                if line.text.startswith("Traceback (") and _same_writer(line, exception.line):
                    return earlier, Match(line, 0, {}, part)
    return None


def read_headless(page: Page, row: int, match: Match) -> Raised | None:
    """An exception whose traceback is cut off or absent."""
    line = match.line
    if not _EXCEPTION.match(line.text):
        return None
    frames = [
        _place(frame)
        for earlier in range(max(0, row - 12), row)
        for other in page.messages(earlier)[:4]
        if _same_writer(other, line) and (frame := _FRAME.match(other.text))
    ]
    after = [other for _, other in islice(page.following(row, match.part, 6), 6) if other.text]
    return Raised(
        message=line.text[:2000],
        line=line,
        more=_rest(line, after),
        where=innermost(frames),
        handled=bool(SURVIVED.search(line.text[:2000])),
        traced=bool(frames) or line.rank is not None,
        uncaught=line.rank is not None,
        replaced=any("During handling of the" in other.text for other in after[:2]),
    )


def _rest(line: Line, after: list[Line]) -> str:
    return "\n".join(other.text[:400] for other in after[:2] if continues(line, other))


def _same_writer(one: Line, other: Line) -> bool:
    return (one.rank, one.writer) == (other.rank, other.writer)


def _handled(page: Page, row: int, start: Match, after: list[Line]) -> bool:
    before = page.messages(row)[: start.part] or (page.messages(row - 1) if row else [])
    if before and _same_writer(before[-1], start.line) and _IGNORED.search(before[-1].text[-400:]):
        return True
    return bool(after and SURVIVED.search(after[0].text[:400]))


def read_stack(page: Page, row: int, start: Match) -> str:
    """Where the crashing thread was, from the dump that follows a fatal error."""
    frames: list[str] = []
    current = False
    for _, line in islice(page.following(row, start.part, _MOST_ROWS), _MOST_ROWS):
        if not _same_writer(line, start.line):
            continue
        if current and (frame := _FRAME.match(line.text)):
            frames.append(_place(frame))
        elif frames or line.text.startswith("Fatal Python"):
            break
        current = current or "Current thread" in line.text
    return innermost(frames[::-1])


def _place(frame: re.Match[str]) -> str:
    file, line, function = (group for group in frame.groups() if group is not None)
    return f"{file}:{line} in {function}"


def innermost(frames: list[str]) -> str:
    """The innermost frame of the user's own code, or else of any."""
    own = [frame for frame in frames if not _LIBRARY.search(frame.rpartition(":")[0])]
    return (own or frames or [""])[-1]
