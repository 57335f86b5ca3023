"""The built-in formats of tool calls, one parser for each.

A policy in training writes anything at all. So a parser never raises, takes linear time, and reads each call apart from
its neighbours. Transformers' response parsing gives up on a whole turn at its first bad call, and is not used here.
"""

import re
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from megarlhf.data import channels
from megarlhf.data.call_ids import NAME_AND_INDEX, NINE_CHARACTERS
from megarlhf.data.tool_calls import ToolCall, ToolSchema
from megarlhf.data.turn_text import MISTRAL_THINK, THINK
from megarlhf.episodes.call_json import CallError, parse_json, read_json_object
from megarlhf.episodes.call_python import read_keyword_arguments

_PYTHON_TAG = "<|python_tag|>"
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}  # templates print values as Python does
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}


class MalformedCall(NamedTuple):
    """An attempt at a tool call that cannot be read."""

    reason: str  # one short line, which the model sees


class ParsedTurn(NamedTuple):
    """One turn of the model's, taken apart into its text and its tool calls."""

    content: str  # the turn's text without its well-formed calls; reasoning and malformed calls stay in it
    calls: list[ToolCall | MalformedCall]  # in the order written


class ToolParser(ABC):
    """Finds the tool calls in a sampled turn."""

    name: str

    @abstractmethod
    def parse(self, text: str, tools: list[ToolSchema], starts_in_reasoning: bool) -> ParsedTurn:
        """Take apart a turn's text, which was decoded with special tokens and without the EOS that ended it.

        `starts_in_reasoning` says that the generation prompt has opened a `<think>`.
        """


class _WrittenCall(NamedTuple):
    """A call, and the span of the turn's text that it takes up."""

    call: ToolCall | MalformedCall
    start: int
    end: int


class _FormatParser(ToolParser):
    """Walks through a turn from the left, past its reasoning, and reads calls wherever the format may have some."""

    _think_or_opening: re.Pattern[str]

    def parse(self, text: str, tools: list[ToolSchema], starts_in_reasoning: bool) -> ParsedTurn:
        functions = {tool["function"]["name"]: tool["function"] for tool in tools}
        written: list[_WrittenCall] = []
        position = end_of_reasoning(text, 0) if starts_in_reasoning else 0
        while match := self._think_or_opening.search(text, position):
            if match[0] == THINK.start:
                position = end_of_reasoning(text, match.end())
            elif found := self._read_calls(text, match.start(), functions):
                written += found
                position = found[-1].end
            else:
                position = match.start() + 1
        return ParsedTurn(_without_calls(text, written), [entry.call for entry in written])

    @abstractmethod
    def _read_calls(self, text: str, start: int, functions: dict[str, Any]) -> list[_WrittenCall]:
        """Return the calls that begin at `start`. `functions` has the tools' schemas by name."""


class _TaggedParser(_FormatParser):
    """A format with each call in tags, such as `<tool_call>`. As in vLLM, a turn's last closing tag may be missing."""

    _CLOSING_TAG = "</tool_call>"
    _think_or_opening = re.compile(f"{THINK.start}|<tool_call>")
    _OPENING = re.compile(r"<tool_call>\s*")
    _CLOSING = re.compile(r"\s*(?:</tool_call>|\Z)")
    _END_OF_MALFORMED = re.compile(r"</tool_call>|(?=<tool_call>)|\Z")

    def _read_calls(self, text: str, start: int, functions: dict[str, Any]) -> list[_WrittenCall]:
        body_start = _after(self._OPENING.match(text, start))
        try:
            call, body_end = self._read_body(text, body_start, functions)
            closing = self._CLOSING.match(text, body_end)
            if not closing:
                raise CallError(f"expected {self._CLOSING_TAG} right after the call")
        except CallError as error:
            end = _after(self._END_OF_MALFORMED.search(text, body_start))
            return [_WrittenCall(MalformedCall(str(error)), start, end)]
        return [_WrittenCall(call, start, closing.end())]

    @abstractmethod
    def _read_body(self, text: str, start: int, functions: dict[str, Any]) -> tuple[ToolCall, int]:
        """Return the call that stands between the tags, and the position after it."""


class HermesParser(_TaggedParser):
    """Reads `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`, as Hermes, Qwen2.5 and Qwen3 write it."""

    name = "hermes"

    def _read_body(self, text: str, start: int, functions: dict[str, Any]) -> tuple[ToolCall, int]:
        fields, end = read_json_object(text, start)
        return _call_from_json(fields, "arguments"), end


class Qwen3XmlParser(_TaggedParser):
    """Reads the calls of Qwen3-Coder and Qwen3.5: `<function=name><parameter=key>value</parameter></function>`."""

    name = "qwen3_xml"
    _FUNCTION = re.compile(r"<function=[ ]*([^<>\s]+)[ ]*>\s*")
    _PARAMETER = re.compile(r"<parameter=([^<>\n]+)>")
    _END_OF_VALUE = re.compile(r"(</parameter>)\s*(?=<parameter=|</function>)|<parameter=|<function=")

    def _read_body(self, text: str, start: int, functions: dict[str, Any]) -> tuple[ToolCall, int]:
        function = self._FUNCTION.match(text, start)
        if not function:
            raise CallError("expected <function=NAME> after <tool_call>")
        schemas = _parameter_schemas(functions, function[1])
        arguments = {}
        position = function.end()
        while parameter := self._PARAMETER.match(text, position):
            end = self._END_OF_VALUE.search(text, parameter.end())
            if not end or not end[1]:
                raise CallError("expected </parameter> after a value, and then another parameter or </function>")
            key = parameter[1].strip()
            value = text[parameter.end() : end.start()].removeprefix("\n").removesuffix("\n")
            arguments[key] = _cast(value, schemas[key]) if key in schemas else value
            position = end.end()
        if not text.startswith("</function>", position):
            raise CallError("expected <parameter=NAME> or </function>")
        return new_call(function[1], arguments), position + len("</function>")


class GlmParser(_TaggedParser):
    """Reads the calls of GLM-4.5 to 4.7: `name<arg_key>key</arg_key><arg_value>value</arg_value>`, in the tags."""

    name = "glm45"
    _NAME = re.compile(r"[\w.-]+")
    _KEY = re.compile(r"\s*<arg_key>([^<>\n]+)</arg_key>\s*<arg_value>")
    _END_OF_VALUE = re.compile(r"(</arg_value>)(?=\s*(?:<arg_key>|</tool_call>|\Z))|<arg_key>")

    def _read_body(self, text: str, start: int, functions: dict[str, Any]) -> tuple[ToolCall, int]:
        name = self._NAME.match(text, start)
        if not name:
            raise CallError("expected the name of a tool after <tool_call>")
        schemas = _parameter_schemas(functions, name[0])
        arguments = {}
        position = name.end()
        while parameter := self._KEY.match(text, position):
            end = self._END_OF_VALUE.search(text, parameter.end())
            if not end or not end[1]:
                raise CallError("expected </arg_value> after a value, and then another <arg_key> or </tool_call>")
            key = parameter[1].strip()
            value = text[parameter.end() : end.start()]
            arguments[key] = _cast(value, schemas[key]) if key in schemas else value
            position = end.end()
        return new_call(name[0], arguments), position


class KimiParser(_TaggedParser):
    """Reads Kimi-K2's calls: an id such as `functions.name:0` and the arguments as JSON, between tokens of its own."""

    name = "kimi_k2"
    _CLOSING_TAG = "<|tool_call_end|>"
    _START = r"<\|tool_calls_section_begin\|>(?:\s*<\|tool_call_begin\|>)?|<\|tool_call_begin\|>"
    _END = r"<\|tool_call_end\|>(?:\s*<\|tool_calls_section_end\|>)?"
    _think_or_opening = re.compile(f"{THINK.start}|{_START}")
    _OPENING = re.compile(rf"(?:{_START})\s*")
    _CLOSING = re.compile(rf"\s*(?:{_END}|\Z)")
    _END_OF_MALFORMED = re.compile(rf"{_END}|(?={_START})|\Z")
    _HEADER = re.compile(r"(?P<id>(?:functions\.)?(?P<name>[\w.-]+)(?::[0-9]+)?)\s*<\|tool_call_argument_begin\|>\s*")

    def _read_body(self, text: str, start: int, functions: dict[str, Any]) -> tuple[ToolCall, int]:
        header = self._HEADER.match(text, start)
        if not header:
            raise CallError("expected functions.NAME:INDEX, and then <|tool_call_argument_begin|>")
        arguments, end = _read_json_arguments(text, header.end())
        return _with_id(new_call(header["name"], arguments), header["id"], NAME_AND_INDEX), end


class _ListParser(_FormatParser):
    """A format in which one opening starts a list of calls."""

    _OPENING: re.Pattern[str]
    # Each of these two has a group `more`, which is not empty where another call of the list follows.
    _AFTER_CALL: re.Pattern[str]
    _END_OF_MALFORMED: re.Pattern[str]

    def _read_calls(self, text: str, start: int, functions: dict[str, Any]) -> list[_WrittenCall]:
        written = []
        position = _after(self._OPENING.match(text, start))
        while True:
            try:
                call, end = self._read_call(text, position)
                following = self._AFTER_CALL.match(text, end)
                if not following:
                    raise CallError("expected another call, or the end of the calls, right after the call")
            except CallError as error:
                call = MalformedCall(str(error))
                following = self._END_OF_MALFORMED.search(text, position)
                assert following
            written.append(_WrittenCall(call, start, following.end()))
            if not following["more"]:
                return written
            position = following.end()
            start = position

    @abstractmethod
    def _read_call(self, text: str, start: int) -> tuple[ToolCall | MalformedCall, int]:
        """Return the call at `start`, and the position after it. Raise `CallError` if its end is not known."""


class MistralParser(_ListParser):
    """Reads what follows `[TOOL_CALLS]`: a JSON list of calls or, in later models, `name[ARGS]{...}`.

    Some of those have `[CALL_ID]` and an id before `[ARGS]`.
    """

    name = "mistral"
    _think_or_opening = re.compile(rf"{THINK.start}|\[TOOL_CALLS\]")
    _OPENING = re.compile(r"\[TOOL_CALLS\]\s*(?:\[\s*(?=\{))?")
    _AFTER_CALL = re.compile(r"\s*(?:(?P<more>,\s*(?=\{))|\])?")
    _END_OF_MALFORMED = re.compile(
        r'(?P<more>,\s*(?=\{\s*"name"\s*:\s*"[^"\\]*"\s*,\s*"arguments"))|(?=\[TOOL_CALLS\])|\Z'
    )
    _HEADER = re.compile(r"(?P<name>[\w.-]+)\s*(?:\[CALL_ID\]\s*(?P<id>[\w-]+)\s*)?\[ARGS\]\s*")

    def parse(self, text: str, tools: list[ToolSchema], starts_in_reasoning: bool) -> ParsedTurn:
        if text.lstrip().startswith(MISTRAL_THINK.start):
            text = text.replace(MISTRAL_THINK.start, THINK.start, 1).replace(MISTRAL_THINK.end, THINK.end, 1)
        return super().parse(text, tools, starts_in_reasoning)

    def _read_call(self, text: str, start: int) -> tuple[ToolCall | MalformedCall, int]:
        if header := self._HEADER.match(text, start):
            arguments, end = _read_json_arguments(text, header.end())
            return _with_id(new_call(header["name"], arguments), header["id"], NINE_CHARACTERS), end
        if not text.startswith("{", start):
            raise CallError("expected NAME[ARGS]{...}, or a JSON list of calls, after [TOOL_CALLS]")
        fields, end = read_json_object(text, start)
        try:
            return _with_id(_call_from_json(fields, "arguments"), fields.get("id"), NINE_CHARACTERS), end
        except CallError as error:
            return MalformedCall(str(error)), end


class Olmo3Parser(_ListParser):
    """Reads OLMo 3's calls: `name(key=value)` as in Python, one to a line, between `<function_calls>` tags."""

    name = "olmo3"
    _think_or_opening = re.compile(f"{THINK.start}|<function_calls>")
    _OPENING = re.compile(r"<function_calls>\s*")
    _AFTER_CALL = re.compile(r"\s*(?:</function_calls>|\Z)|(?P<more>[\s,]+)(?![\s,<])")
    _END_OF_MALFORMED = re.compile(r"(?P<more>\n(?=[\w.-]+\())|</function_calls>|(?=<function_calls>)|\Z")
    _NAME = re.compile(r"([\w.-]+)\(")

    def _read_call(self, text: str, start: int) -> tuple[ToolCall, int]:
        name = self._NAME.match(text, start)
        if not name:
            raise CallError("expected a call such as name(key=value)")
        arguments, end = read_keyword_arguments(text, name.end())
        return new_call(name[1], arguments), end


class HarmonyParser(ToolParser):
    """Reads gpt-oss's calls: messages whose header has `to=functions.name`, and whose body is the arguments as JSON."""

    name = "harmony"

    def parse(self, text: str, tools: list[ToolSchema], starts_in_reasoning: bool) -> ParsedTurn:
        calls: list[ToolCall | MalformedCall] = []
        others = []
        for message in channels.split_messages(text):
            if message.author == "assistant" and message.recipient is not None:
                try:
                    calls.append(self._read_call(message.recipient, message.body.strip()))
                    continue
                except CallError as error:
                    calls.append(MalformedCall(str(error)))
            others.append(message)
        return ParsedTurn(channels.plain_text(others), calls)

    @staticmethod
    def _read_call(recipient: str, body: str) -> ToolCall:
        name = recipient.removeprefix("functions.")
        if not name:
            raise CallError("expected the name of a tool after to=functions.")
        arguments, end = _read_json_arguments(body, 0)
        if end < len(body):
            raise CallError("expected <|call|> right after the arguments")
        return new_call(name, arguments)


class Llama3JsonParser(_FormatParser):
    """Reads Llama 3's calls: `{"name": ..., "parameters": {...}}` at the start of a turn or after `<|python_tag|>`.

    Without that tag, JSON is a call only if it names a tool, or has both a name and parameters. Else it is an answer.
    """

    name = "llama3_json"
    _think_or_opening = re.compile(rf"{THINK.start}|{re.escape(_PYTHON_TAG)}|(?:\A|(?<={THINK.end}))(?=\s*[\[{{])")
    _BEFORE_CALL = re.compile(rf"[\s;,]*(?P<tag>{re.escape(_PYTHON_TAG)})?\s*(?:\[\s*)?")
    _AFTER_CALL = re.compile(r"(?:\s*\])?(?:\s*;)?")
    _START_OF_CALL = re.compile(
        rf"(?:{re.escape(_PYTHON_TAG)}\s*)?"
        r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"(?P<name>[^"\\]*)"'
        r'(?P<arguments>\s*,\s*"(?:parameters|arguments)")?'
    )

    def _read_calls(self, text: str, start: int, functions: dict[str, Any]) -> list[_WrittenCall]:
        written: list[_WrittenCall] = []
        while entry := self._read_call(text, start, functions, follows_call=bool(written)):
            written.append(entry)
            start = entry.end
        return written

    def _read_call(self, text: str, start: int, functions: dict[str, Any], follows_call: bool) -> _WrittenCall | None:
        """Return the call at `start`, with the separators around it. None if what stands there is no call."""
        before = self._BEFORE_CALL.match(text, start)
        assert before
        must_be_call = bool(before["tag"]) or (follows_call and text.startswith("{", before.end()))
        try:
            fields, end = read_json_object(text, before.end())
        except CallError as error:
            if not (must_be_call or self._begins_call(self._START_OF_CALL.match(text, before.end()), functions)):
                return None
            return _WrittenCall(MalformedCall(str(error)), start, self._next_call(text, before.end(), functions))

        name = fields.get("name")
        names_tool = isinstance(name, str) and name in functions
        if not (must_be_call or names_tool or ("name" in fields and fields.keys() & {"parameters", "arguments"})):
            return None
        end = _after(self._AFTER_CALL.match(text, end))
        try:
            return _WrittenCall(_call_from_json(fields, "parameters"), start, end)
        except CallError as error:
            return _WrittenCall(MalformedCall(str(error)), start, end)

    def _next_call(self, text: str, start: int, functions: dict[str, Any]) -> int:
        """Return where the call after a malformed one at `start` begins, or else the end of the text."""
        matches = self._START_OF_CALL.finditer(text, start + 1)
        return next((match.start() for match in matches if self._begins_call(match, functions)), len(text))

    @staticmethod
    def _begins_call(match: re.Match[str] | None, functions: dict[str, Any]) -> bool:
        return match is not None and (match["arguments"] is not None or match["name"] in functions)


BUILT_IN_PARSERS = {
    parser.name: parser()
    for parser in (
        HermesParser,
        Qwen3XmlParser,
        Llama3JsonParser,
        GlmParser,
        KimiParser,
        MistralParser,
        Olmo3Parser,
        HarmonyParser,
    )
}


def new_call(name: str, arguments: dict[str, Any]) -> ToolCall:
    """Return a tool call in the form that chat templates take."""
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def end_of_reasoning(text: str, start: int) -> int:
    """Return the position after the reasoning that is open at `start`. Unclosed, it takes up the rest."""
    end = text.find(THINK.end, start)
    return len(text) if end < 0 else end + len(THINK.end)


def _after(match: re.Match[str] | None) -> int:
    """Return the end of a match that cannot fail."""
    assert match
    return match.end()


def _without_calls(text: str, written: list[_WrittenCall]) -> str:
    """Return a turn's text without its well-formed calls, and without the white space that they leave at its ends."""
    pieces = []
    position = 0
    for entry in written:
        if not isinstance(entry.call, MalformedCall):
            pieces.append(text[position : entry.start])
            position = entry.end
    return "".join([*pieces, text[position:]]).strip() if pieces else text


def _call_from_json(fields: dict[str, Any], arguments_key: str) -> ToolCall:
    """Return the call that a JSON object describes. `arguments_key` is the format's own name for the arguments."""
    name = fields.get("name")
    if not isinstance(name, str) or not name:
        raise CallError('expected the name of a tool under "name"')
    key = next((key for key in (arguments_key, "arguments", "parameters") if key in fields), None)
    if key is None and fields.keys() - {"name", "type", "id"}:
        raise CallError(f'expected the arguments under "{arguments_key}"')
    arguments = fields[key] if key else None
    if isinstance(arguments, str):
        arguments = parse_json(arguments) if arguments.strip() else None
    if not isinstance(arguments, dict | None):
        raise CallError(f'"{key}" must be an object of names and values')
    return new_call(name, arguments or {})


def _read_json_arguments(text: str, start: int) -> tuple[dict[str, Any], int]:
    """Return the arguments of a format that names the tool before them, and the position after them."""
    if not text.startswith("{", start):
        raise CallError("expected the arguments as a JSON object")
    return read_json_object(text, start)


def _with_id(call: ToolCall, written_id: Any, form: re.Pattern[str]) -> ToolCall:
    """Return a call with the id that the model gave it, if that has the format's form. The result will repeat it."""
    return {"id": written_id, **call} if isinstance(written_id, str) and form.fullmatch(written_id) else call


def _parameter_schemas(functions: dict[str, Any], name: str) -> dict[str, Any]:
    """Return the schema of each parameter of a tool. An unknown tool has none."""
    return functions.get(name, {}).get("parameters", {}).get("properties", {})


def _cast(text: str, schema: dict[str, Any]) -> Any:
    """Return an argument's text as a value of a type that its schema allows. It stays text if it is none of them."""
    word = text.strip()
    try:
        value = _PYTHON_CONSTANTS[word] if word in _PYTHON_CONSTANTS else parse_json(text)
    except CallError:
        return text
    if isinstance(value, str):
        return text
    allowed = _allowed_types(schema)
    value_type = _JSON_TYPES[type(value)]
    if not allowed - {"null"} or value_type in allowed or (value_type == "integer" and "number" in allowed):
        return value
    if isinstance(value, float) and "integer" in allowed and value.is_integer():
        return int(value)
    return text


def _allowed_types(schema: dict[str, Any]) -> set[str]:
    """Return the names of the JSON types that a parameter's schema lists."""
    declared = schema.get("type", [])
    types = {declared} if isinstance(declared, str) else set(declared)
    for choice in (*schema.get("anyOf", ()), *schema.get("oneOf", ())):
        types |= _allowed_types(choice)
    if schema.get("nullable"):
        types.add("null")
    return types
