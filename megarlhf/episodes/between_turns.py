"""The gap between two turns of an episode: the tokens with which the chat template writes the replies to the first.

Sampled ids are never encoded again, so an episode cannot be rendered anew after each turn. The template gets an
*outline* of the conversation instead, with placeholders for all that the model wrote and a marker in its last turn.
The gap is what follows that turn's end. How the template rewrites earlier turns thus has no effect.
"""

import re
from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

from megarlhf.data.chat import encode_as_is
from megarlhf.data.chat_template import MARKER, PROBE_TOOL, ChatTemplate, Variables
from megarlhf.data.messages import RESULT_ROLES, Message, Messages
from megarlhf.data.turn_text import THINK, think_block
from megarlhf.episodes.reply_text import ReplyEncoder, StandIns, valid_unicode
from megarlhf.errors import UserError

_TURN_MARKER = f"{MARKER}Turn"
_PLACEHOLDER = "Text"
_UNKNOWN_TOOL = "unknown"  # the name of a malformed call, for the templates that write one before each result
_TOOL_NAME = re.compile(r"[\w.-]{1,128}")
_TAIL_TOKENS = 16  # of a generation prompt, in which an opened think tag is looked for

_PROBE_REPLY = "QzReply"
_WITH_TOOLS = {"tools": [PROBE_TOOL]}
_SYSTEM = {"role": "system", "content": "Be brief."}
_USER = {"role": "user", "content": "Hello"}
_MARKED_TURN = {"role": "assistant", "content": _TURN_MARKER}


class _TurnClosing(NamedTuple):
    """How the template closes a turn of the assistant's that other messages follow."""

    token_id: int | None  # None if it does so with ordinary text
    text: str  # the token's; without one, the text from the outline's marker to the end of what the model writes
    opens_reply: bool = False  # the token is also the header of the reply, as GLM's `<|observation|>` is


class _Gap(NamedTuple):
    """What a template has written between two turns."""

    closing: _TurnClosing
    text: str  # after the closing


class BetweenTurns:
    """Writes the gaps of episodes for one tokenizer, which no other thread may use meanwhile."""

    def __init__(self, tokenizer: Any, eos_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._eos_ids = frozenset(eos_ids)
        self._template = ChatTemplate.of(tokenizer)
        self._reply_encoder = ReplyEncoder(self._template, self._eos_ids)

    def check(self, with_tools: bool, with_env: bool) -> None:
        """Refuse a chat template that cannot write the results of tools, or an environment's reply, after a turn."""
        variables = _WITH_TOOLS if with_tools else {}
        results = [{"role": "tool", "content": f"{_PROBE_REPLY}{number}"} for number in range(2)]
        if with_tools and not self._writes_all(results, variables):
            raise UserError(
                "the chat template cannot write the results of tools, which are messages with the role 'tool'. Set "
                "model.chat_template to one that can. Or use rollout.env with no tools, and let its step run what "
                "the model asks for: its replies are the user's messages."
            )
        if with_env and not self._writes_all([{"role": "user", "content": _PROBE_REPLY}], variables):
            raise UserError(
                "the chat template cannot write a message of the user's after the assistant's turn, as the replies of "
                "rollout.env are. Set model.chat_template to one that can."
            )

    def strips_reasoning(self, variables: Variables) -> bool:
        """Return whether the template drops a turn's reasoning once the user has replied. An episode keeps it."""
        inline = {"role": "assistant", "content": think_block(MARKER) + _PLACEHOLDER}
        in_field = {"role": "assistant", "content": _PLACEHOLDER, "reasoning_content": MARKER}
        if MARKER in self._probe([in_field, _USER], variables):
            return False
        if MARKER in self._probe([in_field], variables, add_generation_prompt=False):
            return True
        rendered = self._probe([inline, _USER], variables)
        return bool(rendered) and MARKER not in rendered

    def opens_reasoning(self, ids: Sequence[int]) -> bool:
        """Return whether a prompt or a gap ends with `<think>`, so that the next turn starts within its reasoning."""
        return self._tokenizer.decode(list(ids[-_TAIL_TOKENS:])).rstrip().endswith(THINK.start)

    def encode(self, conversation: Messages, last_token: int, replies: Messages, variables: Variables) -> list[int]:
        """Return the ids from the end of the conversation's last turn, through `replies`, to the start of the next.

        `last_token` is the turn's last sampled id. Unless it ends a turn, the gap starts with the token that does.
        """
        stand_ins: StandIns = {}
        hidden_replies = [
            reply | {"content": self._reply_encoder.hide(reply["content"], stand_ins)} for reply in replies
        ]
        outline = self._outline(conversation, hidden_replies)
        rendered = self._template.render(outline, variables, add_generation_prompt=True)
        gap = self._find_gap(rendered, replies)
        if gap is None:
            raise UserError(
                "the chat template leaves out the assistant's turn, or its end, when a reply follows it. Set "
                "model.chat_template to one that writes every turn."
            )

        closing = gap.closing
        if closing.token_id is None:
            ids = self._reply_encoder.encode(gap.text, stand_ins)
        else:
            ids = self._reply_encoder.encode(closing.text + gap.text, stand_ins)  # a token can affect the next
            is_closed = last_token == closing.token_id or (last_token in self._eos_ids and not closing.opens_reply)
            if is_closed and ids[0] == closing.token_id:
                del ids[0]
        return ids or encode_as_is(self._tokenizer, "\n")  # two turns must not touch

    def _outline(self, conversation: Messages, replies: Messages) -> Messages:
        """Return a conversation and the replies to its last turn, with nothing in them that the model wrote."""
        messages = [*map(_without_model_text, conversation), *replies]
        outline: Messages = []
        while len(outline) < len(messages):
            index = len(outline)
            if messages[index]["role"] != "assistant":
                outline.append(messages[index])
                continue
            following = (messages[later] for later in range(index + 1, len(messages)))
            results = list(takewhile(lambda message: message["role"] in RESULT_ROLES, following))
            outline += self._turn_with_results(
                _TURN_MARKER if index == len(conversation) - 1 else _PLACEHOLDER, results
            )
        return outline

    def _turn_with_results(self, text: str, results: Messages) -> Messages:
        """Return the outline of a turn and its tool messages, with a call for each, since some templates insist."""
        results = [_with_name_and_id(result, number) for number, result in enumerate(results)]
        if not results or not self._writes_calls:
            return [{"role": "assistant", "content": text}, *results]
        return [_turn_with_calls(text, results if self._takes_several_calls else results[:1]), *results]

    def _find_gap(self, rendered: str, replies: Messages) -> _Gap | None:
        """Return what follows the marked turn of a rendered outline. None if the template has left that turn out."""
        _, marker, rest = rendered.rpartition(_TURN_MARKER)
        usual = self._closing_before_results if replies[0]["role"] == "tool" else self._closing_before_user
        # A variable can make the template close the turn with another EOS, as Llama's `builtin_tools` does.
        others = self._eos_closings if usual.token_id is not None else []
        written = [closing for closing in (usual, *others) if closing.text in rest]
        if not marker or not written:
            return None
        first = min(written, key=lambda closing: rest.index(closing.text))
        return _Gap(first, rest[rest.index(first.text) + len(first.text) :])

    @cached_property
    def _eos_closings(self) -> list[_TurnClosing]:
        """A closing for each EOS that is a token of its own, and so cannot be a part of ordinary text."""
        added = self._tokenizer.added_tokens_decoder
        return [_TurnClosing(token_id, added[token_id].content) for token_id in sorted(self._eos_ids & added.keys())]

    @cached_property
    def _closing_before_user(self) -> _TurnClosing:
        """How the template closes a turn that the user replies to."""
        between = self._text_between([_MARKED_TURN, {"role": "user", "content": _PROBE_REPLY}], {})
        if closing := self._usual_closing(between, with_calls=False):
            return closing
        # gpt-oss and OLMo 3 have one token for the end of a last turn, and another for that of an earlier one.
        has_end_token = self._template.turn_end(self._eos_ids, with_calls=False).token_id is not None
        for token_id in encode_as_is(self._tokenizer, between.strip())[:1]:
            if has_end_token and token_id in self._tokenizer.added_tokens_decoder:
                return _TurnClosing(token_id, self._tokenizer.decode([token_id]))
        return _TurnClosing(None, "")

    @cached_property
    def _closing_before_results(self) -> _TurnClosing:
        """How the template closes a turn that the results of tools follow."""
        turn, result = self._turn_with_results(_TURN_MARKER, [{"role": "tool", "content": _PROBE_REPLY}])
        between = self._text_between([turn, result], _WITH_TOOLS)
        if closing := self._usual_closing(between, with_calls=True):
            return closing
        if self._closing_before_user.token_id is not None and self._closing_before_user.text in between:
            return self._closing_before_user
        end_of_call = self._text_between([turn], _WITH_TOOLS, add_generation_prompt=False)
        end_of_text = self._text_between([_MARKED_TURN], _WITH_TOOLS, add_generation_prompt=False)
        return _TurnClosing(None, end_of_call.removesuffix(end_of_text))

    def _usual_closing(self, between: str, with_calls: bool) -> _TurnClosing | None:
        """Return the token at which sampling stops, if the template also writes it `between` a turn and a reply."""
        end = self._template.turn_end(self._eos_ids, with_calls)
        if end.token_id is None or end.token_id not in encode_as_is(self._tokenizer, between):
            return None
        return _TurnClosing(end.token_id, self._tokenizer.decode([end.token_id]), end.is_next_turns)

    @cached_property
    def _writes_calls(self) -> bool:
        return self._renders_calls(1)

    @cached_property
    def _takes_several_calls(self) -> bool:
        return self._renders_calls(2)

    def _renders_calls(self, count: int) -> bool:
        """Return whether the template takes a turn with so many calls and their results, and writes a call."""
        results = [_with_name_and_id({"role": "tool", "content": _PLACEHOLDER}, number) for number in range(count)]
        return _TURN_MARKER in self._probe([_turn_with_calls(_TURN_MARKER, results), *results], _WITH_TOOLS)

    def _writes_all(self, replies: Messages, variables: Variables) -> bool:
        """Return whether the gap before a next turn has the text of each of some replies."""
        rendered = self._probe(self._outline([_MARKED_TURN], replies), variables)
        gap = self._find_gap(rendered, replies)
        return gap is not None and all(reply["content"] in gap.text for reply in replies)

    def _text_between(self, messages: Messages, variables: Variables, add_generation_prompt: bool = True) -> str:
        """Return what the template writes from a probe's marked turn up to the text of any reply."""
        rendered = self._probe(messages, variables, add_generation_prompt)
        return rendered.rpartition(_TURN_MARKER)[2].partition(_PROBE_REPLY)[0]

    def _probe(self, messages: Messages, variables: Variables, add_generation_prompt: bool = True) -> str:
        """Render some messages after a prompt, which has a system message if it must. "" if the template refuses."""
        for prompt in ([_USER], [_SYSTEM, _USER]):
            try:
                return self._template.render(prompt + messages, variables, add_generation_prompt=add_generation_prompt)
            except UserError:
                continue
        return ""


def _without_model_text(message: Message) -> Message:
    """Return an earlier message for the outline. The user's words stay, since a template may obey their `/no_think`."""
    if message["role"] in ("assistant", *RESULT_ROLES):
        return message | {"content": _PLACEHOLDER}
    return message | {"content": valid_unicode(message["content"])}


def _with_name_and_id(result: Message, number: int) -> Message:
    """Return a tool message with a name and a call's id that are safe to write. The model may have chosen both."""
    name = result.get("name")
    if not isinstance(name, str) or not _TOOL_NAME.fullmatch(name) or MARKER in name:
        name = _UNKNOWN_TOOL
    call_id = result.get("tool_call_id")
    if not call_id or MARKER in str(call_id):  # a parser keeps only ids of a few plain characters
        call_id = f"none{number:05}"
    return result | {"name": name, "tool_call_id": call_id}


def _turn_with_calls(text: str, results: Messages) -> Message:
    """Return a turn with a call for each tool message, which has `text` as its argument."""
    calls = [
        {
            "id": result["tool_call_id"],
            "type": "function",
            "function": {"name": result["name"], "arguments": {"probe_key": text}},
        }
        for result in results
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}
