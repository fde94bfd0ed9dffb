"""Split a magic's line into words and `key=value` pairs. Nothing in it is evaluated."""

from __future__ import annotations

import ast
import re
from typing import Any

from dtf_lab.common.errors import ArgumentError

_QUOTED = r"""'[^']*'|"[^"]*\""""
_WORD = re.compile(
    rf"""(?:{_QUOTED}|\[(?:{_QUOTED}|[^\]])*\]|\{{(?:{_QUOTED}|[^}}])*\}}|[^\s'"])+"""
)
_ITEM = re.compile(rf"""(?:{_QUOTED}|[^,'"])+""")
_OPTION = re.compile(r"(\w=)('[A-Za-z]\w*'|\['[A-Za-z]\w*'(?:, '[A-Za-z]\w*')*\])")
_CALL = re.compile(r"\b(?:dtf_lab\.|dtf\.)?(start|connect|scale|adapt|stop)\(([^()]*)\)")


def split(line: str) -> tuple[list[str], dict[str, str]]:
    words: list[str] = []
    pairs: dict[str, str] = {}
    end = 0
    for match in [*_WORD.finditer(line), None]:
        if line[end : match.start() if match else None].strip():
            raise ArgumentError("A quote is not closed.")
        if match is None or match[0].startswith("#"):
            break
        end = match.end()
        if line[end : end + 1].strip():
            raise ArgumentError("A quote is not closed.")
        if pair := re.fullmatch(r"-{0,2}([\w-]*)=(.*)", match[0], re.DOTALL):
            key = pair[1].replace("-", "_")
            if not key or not pair[2]:
                raise ArgumentError("Write key=value, with no spaces around the = sign.")
            if key in pairs:
                raise ArgumentError(f"{key} is given twice.")
            pairs[key] = pair[2]
        else:
            words.append(match[0])
    return words, pairs


def is_quoted(text: str) -> bool:
    return bool(re.fullmatch(_QUOTED, text))


def value(text: str) -> Any:
    """A Python literal, `true` or `false`, a list written `a,b`, or else the text itself."""
    if is_quoted(text):
        return text[1:-1]
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if not text.startswith(("[", "{")) and "," in text and (items := _ITEM.findall(text)) != [text]:
        return [value(item) for item in items]
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        bracketed = text.startswith("[") and text.endswith("]")
        return [value(item.strip()) for item in _ITEM.findall(text[1:-1])] if bracketed else text


def advice(text: str, prefix: str) -> str:
    """A message's calls and options, as they would be typed after `prefix`."""

    def option(found: re.Match[str]) -> str:
        return found[1] + ",".join(re.findall(r"'(\w+)'", found[2]))

    def call(found: re.Match[str]) -> str:
        return f"{prefix} {found[1]} {found[2].replace(', ', ' ')}".rstrip()

    text = _OPTION.sub(option, text)
    return _CALL.sub(call, text).replace("tabular()", "tabular")
