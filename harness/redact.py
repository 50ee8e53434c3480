"""Finds secrets, and removes them from text and data. Nodes import this: stdlib only."""

from __future__ import annotations

import json
import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, TypeVar
from urllib.parse import quote, quote_plus, unquote

REDACTED = "<redacted>"

Data = TypeVar("Data")

# These are matched against a name's words, lower-cased and joined by single spaces.
_CERTAIN = re.compile(
    r"(?:password|passwd|passphrase|secret|credentials?)\b"
    r"|\b(?:api|access|account|private|auth|ssh|hf|wandb|master|license|encryption|signing|client)"
    r" ?(?:key|token)\b"
)
_LIKELY = re.compile(r"(?:token|\b(?:key|auth|authorization|pat|pass|pwd))(?: id| \d+)?$")
_POSSIBLE = re.compile(r"\b(?:token|key|auth|pat)\b")
_SETTING = re.compile(
    r" (?:mode|path|file|dir|sock|port|enabled?|name|length|type|method|format|timeout)$|^nccl ib "
    r"|\b(?:pad|eos|bos|unk|sep|cls|mask|max|min|num|per|start|end|stop|next|special|image) token"
    r"|\b(?:sort|text|json|label|input|output|cache|metric|data|target|primary|group|prompt) key"
    r"|\b(?:first|second|last|forward|backward|single|two|multi) pass"
)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_SWITCH = re.compile(r"|[01]|true|false|yes|no|on|off|none|null", re.IGNORECASE)
# A number, a version, a path, a tokenizer's token, or a short word.
_ORDINARY = re.compile(r"-?\d{1,5}(?:\.\d+)*|(?:~|\.*)/[\w./-]*|<.*>|\[.*\]|[a-z_]{1,7}")
# What an option such as --label-key names: words, perhaps with a size or a version among them.
_FIELD = re.compile(r"[a-z]{1,14}(?:[-_./](?:[a-z]{1,14}|[a-z]?\d{1,4}[a-z]?))*")
_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])\S{12,}")
_SOURCE_CODE = re.compile(r"[a-z_.]+(?:[(\[].*)?")

# Each has the text to keep, then the secret.
_URL_LOGIN = re.compile(r"""(://)([^/\s"]{1,2048}|[^/\s"@:]{1,256}:(?!\d+/)[^\s"@]{1,256})(?=@)""")
_URL_SIGNATURE = re.compile(
    r"([?&][\w-]{0,32}(?:token|key|signature|sig|credential)=)([^&\s]+)", re.I
)
_BEARER = re.compile(r"(Bearer )([\w.~+/=-]{8,})")
# It starts at the telling part of a name, which is far quicker than trying every word.
_ASSIGNMENT = re.compile(
    r"""((?:token|secret|pass|pwd|key|auth|credential|_pat)[\w-]{0,24})(=|['"]: ?(?=['"])| )"""
    r"""(?:'([^'\n]{1,400})'|"([^"\n]{1,400})"|([^\s'"\\,;&)\]}]+))""",
    re.IGNORECASE,
)
_NAME_SO_FAR = re.compile(r"[\w.-]*$")
# Replacing a shorter value wherever it occurs would mangle ordinary text.
_SHORTEST_ANYWHERE = 8
_SHORTEST_AS_A_WORD = 5
_LONGEST_REMEMBERED = 200
_TEXTLESS = {type(None), bool, int, float}


@lru_cache(maxsize=4096)
def _words(name: str) -> str:
    return " ".join(_WORD.findall(name)).lower()


def is_secret(name: str, value: str | None = None) -> bool:
    """Of a variable, option or parameter. Without its value, whether it could be."""
    words = _words(name)
    if _SETTING.search(words) or (value is not None and _SWITCH.fullmatch(value)):
        return False
    if _CERTAIN.search(words):
        return True
    if value and name.islower() and words.endswith("key") and _FIELD.fullmatch(value):
        return False
    if _LIKELY.search(words):
        return value is None or not _ORDINARY.fullmatch(value)
    return bool(_POSSIBLE.search(words) and (value is None or _RANDOM.fullmatch(value)))


class Redactor:
    """It gathers secret values once, and removes them wherever they appear, quoted or not.

    It knows this process's environment, each mapping of names to values that it is given, and the
    words of commands. It also removes what only looks like a secret, such as the login in a URL.
    """

    def __init__(self, *named: Mapping[str, Any], commands: Iterable[Sequence[str]] = ()) -> None:
        pairs = {(name, str(value)) for own in (os.environ, *named) for name, value in own.items()}
        pairs |= {pair for words in commands for pair in _named_words(words)}
        values = {value for name, value in pairs if is_secret(name, value)}
        values |= {found for _, value in pairs for found in _secrets_inside(value)}
        forms = {form for value in values - {REDACTED} for form in _forms(value)}
        self._anywhere = sorted(
            (form for form in forms if len(form) >= _SHORTEST_ANYWHERE), key=len, reverse=True
        )
        short = [
            re.escape(form)
            for form in forms
            if _SHORTEST_AS_A_WORD <= len(form) < _SHORTEST_ANYWHERE
            and not (_ORDINARY.fullmatch(form) or form.isdigit())
        ]
        self._as_words = re.compile(rf"(?<!\w)(?:{'|'.join(short)})(?!\w)") if short else None
        # Records repeat a few names and phases thousands of times.
        self._remembered = lru_cache(maxsize=4096)(self._text)

    def text(self, text: str) -> str:
        return self._remembered(text) if len(text) <= _LONGEST_REMEMBERED else self._text(text)

    def variables(self, environment: Mapping[str, str]) -> dict[str, str]:
        return self.data(dict(environment))

    def command(self, words: Sequence[str]) -> list[str]:
        return [
            word.removesuffix(value) + REDACTED if is_secret(name, value) else self.text(word)
            for word, (name, value) in zip(words, _named_words(words), strict=True)
        ]

    def data(self, value: Data, then: Callable[[str], str] = str) -> Data:
        """Redact every string in lists, dicts and dataclasses, and pass it through `then`."""

        def clean(item: Any) -> Any:
            kind = type(item)
            if kind is str:
                return then(self.text(item))
            if kind is dict:
                return {name: named(name, own) for name, own in item.items()}
            if kind in (list, tuple):
                if not item or (type(item[0]) is type(item[-1]) in (int, float)):
                    return item
                if all(type(word) is str for word in item):
                    return kind(map(then, self.command(item)))
                return kind(map(clean, item))
            changed = {
                name: cleaned
                for name in getattr(kind, "__dataclass_fields__", ())
                if type(own := getattr(item, name)) not in _TEXTLESS
                and (cleaned := clean(own)) != own
            }
            return replace(item, **changed) if changed else item

        def named(name: object, item: Any) -> Any:
            if type(name) is not str or not is_secret(name):
                return clean(item)
            if type(item) is list:
                return [named(name, own) for own in item]
            hidden = type(item) in (str, int) and is_secret(name, str(item))
            return REDACTED if hidden else clean(item)

        return clean(value)

    def _text(self, text: str) -> str:
        if not text.isascii():  # A lone surrogate can't be written as UTF-8.
            text = text.encode(errors="replace").decode()
        for form in self._anywhere:
            text = text.replace(form, REDACTED)
        if self._as_words:
            text = self._as_words.sub(REDACTED, text)
        for pattern in (_URL_LOGIN, _URL_SIGNATURE, _BEARER):
            text = pattern.sub(rf"\1{REDACTED}", text)
        pieces, position = [], 0
        for start, end in _assigned_secrets(text):
            pieces += [text[position:start], REDACTED]
            position = end
        return "".join([*pieces, text[position:]])


def _named_words(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each word as a value with its name: `--name value`, `--name=value` or `name=value`."""
    for before, word in zip(["", *words], words, strict=False):
        name, equals, value = word.partition("=")
        option = re.fullmatch(r"--?[\w.-]+", before) and not word.startswith("--")
        if option and is_secret(before, word):
            yield before, word
        elif equals and re.fullmatch(r"[-+~]*[\w./@-]+", name):
            yield name, value
        else:
            yield "", word


def _assigned_secrets(text: str) -> Iterator[tuple[int, int]]:
    position = 0
    while match := _ASSIGNMENT.search(text, position):
        lead = _NAME_SO_FAR.search(text, max(match.start() - 40, 0), match.start())
        name, group = (lead[0] if lead else "") + match[1], match.lastindex or 0
        option, value = name.startswith("--"), match[group]
        prose = match[2] == " " and (not option or value.startswith("--"))
        # As in a traceback's `login(token=args.token)`.
        code = group == 5 and not option and name.islower() and _SOURCE_CODE.fullmatch(value)
        if prose or (code and not _CERTAIN.search(_words(name))) or not is_secret(name, value):
            position = match.end(1)
        else:
            position = match.end()
            yield match.span(group)


def _secrets_inside(value: str) -> Iterator[str]:
    for _, login in _URL_LOGIN.findall(value):
        yield login.partition(":")[2] or login
    for pattern in (_URL_SIGNATURE, _BEARER):
        yield from (secret for _, secret in pattern.findall(value))
    yield from (value[start:end] for start, end in _assigned_secrets(value))


def _forms(value: str) -> set[str]:
    """The ways in which a program may print it back."""
    forms = {value, value.strip(), unquote(value), repr(value)[1:-1], ascii(value)[1:-1]}
    forms |= {json.dumps(value, ensure_ascii=escaped)[1:-1] for escaped in (True, False)}
    forms |= {encode(value, safe="", errors="replace") for encode in (quote, quote_plus)}
    forms.add(shlex.quote(value).removeprefix("'").removesuffix("'"))
    if len(lines := value.splitlines()) > 1:  # As a key file has, between its "-----" lines.
        forms.update(*(_forms(line) for line in lines if not line.startswith("-----")))
    return forms
