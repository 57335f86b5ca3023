"""The arguments of a call in Python's syntax. They are rewritten as JSON and read as that: nothing is evaluated."""

import json
import re
from typing import Any

from megarlhf.episodes.call_json import CallError, parse_json

_JSON_WORDS = {"True": "true", "False": "false", "None": "null"}
_DEPTH_CHANGES = {"[": 1, "{": 1, "]": -1, "}": -1}
_TOKEN = re.compile(
    r"""\s*+(?:
        (?P<string> (?P<quotes>"{3}|'{3}) (?:\\.|[^\\])*? (?P=quotes) | "(?:[^"\\\n]|\\.)*+" | '(?:[^'\\\n]|\\.)*+' )
        | (?P<keyword>[^\W\d][\w-]*+) \s*+ =
        | (?P<word>-?[\w.]++(?:(?<=[0-9][eE])[+-][0-9]++)?)
        | (?P<mark>[\[\]{}:,)])
    )""",
    re.VERBOSE | re.DOTALL,
)
_ESCAPE_OR_CHARACTER = re.compile(
    r'(?P<as_in_json>\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4}))'
    r'|\\(?P<code>x[0-9a-fA-F]{2}|U000[0-9a-fA-F]{5})|\\\'|["\\\x00-\x1f]'
)


def read_keyword_arguments(text: str, start: int) -> tuple[dict[str, Any], int]:
    """Return the `name=value` pairs that follow an opening parenthesis at `start`, and the position after the call.

    A value is a literal, in Python's spelling or in JSON's: a string, a number, a constant, a list or a dict.
    """
    pieces: list[str] = []
    depth = 0
    position = start
    while token := _TOKEN.match(text, position):
        position = token.end()
        mark = token["mark"]
        starts_argument = not depth and pieces[-1:] in ([], [","])
        if mark != ")" and starts_argument != bool(token["keyword"]):
            break
        if mark in (")", "]", "}") and pieces[-1:] == [","]:
            pieces.pop()
        if mark == ")":
            return _decode(pieces), position
        depth += _DEPTH_CHANGES.get(mark, 0)
        if token["string"]:
            pieces.append(_as_json_string(token["string"], num_quotes=3 if token["quotes"] else 1))
        elif token["keyword"]:
            pieces.append(f'"{token["keyword"]}":')
        else:
            pieces.append(mark or _JSON_WORDS.get(token["word"], token["word"]))
    raise CallError("expected arguments as name=value, each a plain literal, and then )")


def _decode(pieces: list[str]) -> dict[str, Any]:
    try:
        return parse_json(f"{{{' '.join(pieces)}}}")
    except CallError as error:
        if str(error).startswith("invalid JSON"):  # it would count the characters of a text that the model never wrote
            raise CallError("expected each argument to be a string, number, boolean, None, list or dict") from None
        raise


def _as_json_string(literal: str, num_quotes: int) -> str:
    """Return a string literal as JSON writes it. A backslash that starts no known escape stays, as in Python."""

    def rewrite(match: re.Match[str]) -> str:
        if match["as_in_json"]:
            return match[0]
        if match["code"]:
            return json.dumps(chr(int(match["code"][1:], 16)))[1:-1]
        return "'" if match[0] == "\\'" else json.dumps(match[0])[1:-1]

    return f'"{_ESCAPE_OR_CHARACTER.sub(rewrite, literal[num_quotes:-num_quotes])}"'
