"""`rollout.tool_parser`: what finds the tool calls in a turn. It is built in, the tokenizer's own, or the user's."""

import inspect
import json
import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from transformers.utils.chat_parsing.response_templates import load_response_template

from megarlhf.data.chat_template import PROBE_TOOL, ChatTemplate
from megarlhf.data.messages import REASONING_FIELDS, Message, Messages
from megarlhf.data.tool_calls import ToolCall, ToolSchema, read_tool_calls
from megarlhf.data.turn_text import THINK, TurnWriter, think_block
from megarlhf.episodes.call_formats import (
    BUILT_IN_PARSERS,
    MalformedCall,
    ParsedTurn,
    ToolParser,
    end_of_reasoning,
    new_call,
)
from megarlhf.episodes.call_json import CallError, parse_json
from megarlhf.episodes.reply_text import valid_unicode
from megarlhf.errors import UserError, first_line
from megarlhf.user_code.imports import USER_CODE_ERRORS, load

__all__ = ["MalformedCall", "ParsedTurn", "ToolParser", "find_tool_parser"]

_MAX_REASON_CHARACTERS = 200
_MAX_RESPONSE_TEMPLATE_CALLS = 32  # in one turn
_MEMORY_ADDRESS = re.compile(r" at 0x[0-9a-f]+")  # in an object's repr; it differs from run to run

_PROBE_VALUE = "Paris"
_PROBE_CALL = new_call("probe", {"probe_key": _PROBE_VALUE})


def find_tool_parser(setting: str, template: ChatTemplate) -> ToolParser:
    """Return the parser that `rollout.tool_parser` names. `auto` is the one that reads the template's own calls."""
    if setting in BUILT_IN_PARSERS:
        return BUILT_IN_PARSERS[setting]
    if setting != "auto":
        return _UserParser(setting)

    turn, starts_in_reasoning = _write_probe_call(template)
    for parser in _candidates(template.tokenizer):
        match parser.parse(turn, [PROBE_TOOL], starts_in_reasoning).calls:
            case [{"function": function}] if function == _PROBE_CALL["function"]:
                return parser
    subject = "rollout.tool_parser=auto takes the format of tool calls from the chat template"
    formats = f"{', '.join(BUILT_IN_PARSERS)}, or file.py:name for a function of your own"
    if _PROBE_VALUE in turn:
        raise UserError(
            f"{subject}, which writes them in a format that no built-in parser reads: {turn.strip()[:200]!r}. Set "
            f"rollout.tool_parser to the model's format ({formats}), or model.chat_template to a template with one of "
            "those."
        )
    raise UserError(
        f"{subject}, which writes none. Set rollout.tool_parser to the format that your prompts ask for ({formats}), "
        "or model.chat_template to a template that writes tools."
    )


class _ResponseTemplateParser(ToolParser):
    """Reads a turn with the tokenizer's `response_template`, by Transformers' response parsing.

    That searches the rest of the turn again after each call, with the template's own patterns, which can take minutes
    on a policy that repeats itself. So it gets only turns that open at least one call, and no more than a limit.
    """

    name = "response_template"

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        try:
            field = load_response_template(tokenizer.response_template).fields.get("tool_calls")
        except (ValueError, TypeError) as error:
            raise UserError(
                f"the tokenizer's response_template is not valid ({first_line(error)}). Mend it in "
                "tokenizer_config.json, or set rollout.tool_parser."
            ) from None
        self._opening = field.open_re if field else None

    def parse(self, text: str, tools: list[ToolSchema], starts_in_reasoning: bool) -> ParsedTurn:
        has_reasoning = starts_in_reasoning or text.lstrip().startswith(THINK.start)
        start = end_of_reasoning(text, 0) if has_reasoning else 0
        num_openings = self._count_openings(text[start:])
        if not num_openings:
            return ParsedTurn(text, [])
        if num_openings > _MAX_RESPONSE_TEMPLATE_CALLS:
            return ParsedTurn(text, [MalformedCall(f"a turn may have at most {_MAX_RESPONSE_TEMPLATE_CALLS} calls")])
        try:
            message = self._tokenizer.parse_response(text[start:], prefix="", tools=tools)
            calls = _checked_calls(message.get("tool_calls"))
            content = text[:start] + _content_with_reasoning(message)
        except CallError as error:
            return ParsedTurn(text, [MalformedCall(str(error))])
        except Exception:  # whose message quotes the turn, or speaks of the response template
            return ParsedTurn(text, [MalformedCall("the call does not follow the format")])
        return ParsedTurn(content if calls else text, [*calls])

    def _count_openings(self, text: str) -> int:
        """Return how many calls a text opens, up to one past the limit. With no mark for that, any text is one."""
        if self._opening is None:
            return 1 if text else 0
        return len(list(islice(self._opening.finditer(text), _MAX_RESPONSE_TEMPLATE_CALLS + 1)))


class _UserParser(ToolParser):
    """Reads a turn with a user's function of its text, which returns the calls, or a message with them."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._function = _load_parser(name)

    def parse(self, text: str, tools: list[ToolSchema], starts_in_reasoning: bool) -> ParsedTurn:
        try:
            result = self._function(text)
            is_message = isinstance(result, dict) and bool(result.keys() & {"role", "content", "tool_calls"})
            calls = _checked_calls(result.get("tool_calls") if is_message else result)
            content = _content_with_reasoning(result) if calls and is_message else text
        except CallError as error:
            return ParsedTurn(text, [MalformedCall(str(error))])
        except USER_CODE_ERRORS as error:
            return ParsedTurn(text, [MalformedCall(_describe(error))])
        return ParsedTurn(content, [*calls])


def _candidates(tokenizer: Any) -> Iterator[ToolParser]:
    """Yield the parsers among which `auto` chooses, the preferred ones first."""
    yield from BUILT_IN_PARSERS.values()
    if getattr(tokenizer, "response_template", None):
        yield _ResponseTemplateParser(tokenizer)


def _load_parser(name: str) -> Callable[[str], Any]:
    """Return the function that `file.py:name` names, if it can be called with a text."""
    function = load("rollout.tool_parser", name)
    advice = "Write it as `def parse(text: str) -> list[dict]`."
    if any(map(inspect.iscoroutinefunction, (function, type(function).__call__))) or inspect.isasyncgenfunction(
        function
    ):
        raise UserError(f"rollout.tool_parser={name} is async, and must be a plain function. {advice}")
    if inspect.isclass(function) or inspect.isgeneratorfunction(function):
        raise UserError(f"rollout.tool_parser={name} must be a function that returns the calls. {advice}")
    try:
        inspect.signature(function).bind("")
    except (TypeError, ValueError) as error:
        raise UserError(
            f"rollout.tool_parser={name} cannot be called with a turn's text alone ({error}). {advice}"
        ) from None
    return function


def _write_probe_call(template: ChatTemplate) -> tuple[str, bool]:
    """Return a turn with one call as the template has it, or else "", and whether it starts within the reasoning."""
    eos_ids = {template.tokenizer.eos_token_id} - {None}
    variables = {"tools": [PROBE_TOOL]}
    context: Messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    message = {"role": "assistant", "content": "", "tool_calls": [_PROBE_CALL | {"id": "probe1234"}]}
    for messages in (context[1:], context):
        try:
            prompt = template.render(messages, variables, add_generation_prompt=True)
            turn = TurnWriter(template, eos_ids).write(messages, prompt, message, variables)
        except UserError:
            continue
        if (end_id := template.turn_end(eos_ids, with_calls=True).token_id) is not None:
            turn = turn.removesuffix(template.tokenizer.decode([end_id]))
        return turn, prompt.rstrip().endswith(THINK.start)
    return "", False


def _checked_calls(value: Any) -> list[ToolCall]:
    """Return copies of the calls that another parser has found, within the limits on what built-in ones return."""
    try:
        calls = read_tool_calls(list(value) if isinstance(value, tuple) else value, "tool_calls")
        texts = [json.dumps(call["function"]) for call in calls]
    except (ValueError, TypeError, RecursionError):
        raise CallError("expected calls that each have a name, and an object of JSON values as arguments") from None
    return [new_call(**parse_json(text)) for text in texts]


def _content_with_reasoning(message: Message) -> str:
    """Return the text of a message that another parser has made, after any reasoning that it has set apart."""
    content = message.get("content") or ""
    reasoning = next((message[field] for field in REASONING_FIELDS if message.get(field)), "")
    if not isinstance(content, str) or not isinstance(reasoning, str):
        raise CallError("expected the turn's content and reasoning to be text")
    return valid_unicode(think_block(reasoning) + content if reasoning else content)


def _describe(error: BaseException) -> str:
    """Return an error of the user's parser as one short line, which is the same in every run."""
    try:
        line = f"{type(error).__name__}: {first_line(error)}"
    except Exception:  # an error may hold a value that cannot be printed
        line = type(error).__name__
    return valid_unicode(_MEMORY_ADDRESS.sub("", line)[:_MAX_REASON_CHARACTERS])
