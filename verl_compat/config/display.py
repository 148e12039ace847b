"""What a message may show of a user's settings. Logs and CI annotations are read by many, and configs hold API keys."""

from __future__ import annotations

import re
import unicodedata

from verl_compat.catalog import config_keys

HIDDEN = "<hidden>"

# Short words, numbers and paths. A token has a longer run of letters, and an address has a colon.
_PLAIN = re.compile(r"(?:[^\W_]{1,15}(?![^\W_])|[_./~+,-]){0,40}")
_REFERENCE = re.compile(r"\$\{(?:oc\.env:)?[\w.]{1,200}\}")
# In a line of a file, a secret is known by the end of its name, by its place in an address, or by its shape.
_SECRET_WORD = r"(?i:api[_-]?key|access[_-]?key|secret(?:[_-]?key)?|passw(?:or)?d)"
_SECRET_NAME = rf"""(?:(?:{_SECRET_WORD}|_TOKEN)["']?\]? {{0,3}}[=:] {{0,3}}|--{_SECRET_WORD} )"""
_SECRET_VALUE = r"""[^\s"'${<][^\s"']{5,}"""
_QUOTED_SECRET = re.compile(rf"""({_SECRET_NAME}["']|Bearer ){_SECRET_VALUE}""")
_BARE_SECRET = re.compile(f"({_SECRET_NAME}){_SECRET_VALUE}")
_SECRET_IN_ADDRESS = re.compile(r"(://[^\s/:@]{0,99}:)[^\s/@${]{1,999}(?=@)")
_SECRET_SHAPE = re.compile(r"(?<![^\W_])(?:sk-[\w-]{20,}|(?:hf_|ghp_|(?<![/.])(?=(?:[A-Za-z]*\d){3}))[A-Za-z0-9]{24,})")
_PASTED = re.compile("[\xa0\xad\u2000-\u200f\u2010-\u2015\u2018-\u201f\u202f\u2060\u2212\u3000\ufeff\uff1a]")


def may_show(key: str, value: object) -> bool:
    """Only what cannot be a secret: a switch, a plain reference, or a plain value of one of verl's own keys."""
    if value is None or isinstance(value, bool) or _REFERENCE.fullmatch(str(value)):
        return True
    if isinstance(value, list):
        return all(may_show(key, item) for item in value)
    is_known = key in config_keys.all_keys() or key.startswith("verl_compat.")
    return is_known and not key.endswith("url") and is_plain(str(value))


def is_plain(text: str) -> bool:
    return bool(_PLAIN.fullmatch(text))


def shown_value(key: str, value: object) -> str:
    """The way to put the value of a setting into a message."""
    return repr(value) if may_show(key, value) else HIDDEN


def without_secrets(line: str, *, is_python: bool) -> str:
    """A line of a user's file, less its keys and passwords. In Python, a value without quotes is code."""
    for pattern in (_QUOTED_SECRET, _SECRET_IN_ADDRESS, *(() if is_python else (_BARE_SECRET,))):
        line = pattern.sub(rf"\1{HIDDEN}", line)
    return _SECRET_SHAPE.sub(HIDDEN, line)


def cause_of(error: Exception) -> str:
    """The first line of a parser's error, less the input that it quotes. A single character stays."""
    line = str(error).strip().partition("\n")[0] or type(error).__name__
    return printable(re.sub(r"""(['"]).{2,}\1""", lambda m: m[0] if len(m[0]) < 5 else HIDDEN, line))


def printable(text: str) -> str:
    """``text`` on one line, with no terminal escape and nothing that GitHub's runner takes for a command."""
    if not text.isprintable():
        text = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
    return without_commands(text)


def without_commands(text: str) -> str:
    return re.sub(r"^(\s*)::", r"\1:\\:", text).replace("##[", "#\\#[")


def pasted_character(text: str) -> str | None:
    """Names the first character that web pages and word processors put for a space, a dash, a quote or a colon."""
    found = _PASTED.search(text)
    return found and f"U+{ord(found[0]):04X} ({unicodedata.name(found[0]).lower()})"
