"""A tokenizer's chat template: rendering with it, and finding out what it can write.

Templates differ in the fields that they read, and most leave out what they do not know without a word. Nothing here
knows any template by name. Each is tried on small *probes*, whose texts are markers that are looked for in the result.
"""

import json
import re
from collections.abc import Collection, Mapping
from functools import cached_property, lru_cache
from os.path import commonprefix
from types import MappingProxyType
from typing import Any, NamedTuple

from megarlhf.data.call_ids import IdStyle, id_with_name, nine_character_id, with_call_ids
from megarlhf.data.limits import MAX_RENDERED_CHARACTERS
from megarlhf.data.messages import REASONING_FIELDS, Message, Messages, check_text
from megarlhf.data.tool_calls import ToolCall
from megarlhf.errors import UserError, first_line

# What a template is given besides the messages: `tools`, and settings such as `enable_thinking`.
Variables = Mapping[str, Any]
NO_VARIABLES: Variables = MappingProxyType({})

MARKER = "QzProbe"
_ROLE_FALLBACKS = {"developer": "system", "function": "tool", "ipython": "tool"}
_TAGGED_RESULT = re.compile(r"\s*<tool_response>(.*)</tool_response>\s*", re.DOTALL)
_MAX_REMEMBERED_OUTLINES = 4096


def _probe_call(value: str, name: str = "probe") -> ToolCall:
    return {"id": "probe1234", "type": "function", "function": {"name": name, "arguments": {"probe_key": value}}}


_PARAMETERS = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "A key."}}}
PROBE_TOOL = {
    "type": "function",
    "function": {"name": "probe", "description": f"{MARKER}Tool", "parameters": _PARAMETERS},
}
_USER = {"role": "user", "content": "Hello"}
_ANSWER = {"role": "assistant", "content": MARKER}
_CALL = {"role": "assistant", "content": "", "tool_calls": [_probe_call(MARKER)]}
_RESULT = {"role": "tool", "content": "Done", "name": "probe", "tool_call_id": "probe1234"}


class TurnEnd(NamedTuple):
    """How a template ends one kind of the assistant's turns."""

    token_id: int | None = None  # at which sampling must stop; None if the template has no such token
    trailer: str = ""  # what the template writes after that token, and a model never does
    is_next_turns: bool = False  # the token is the first of the next turn, so a last turn lacks it


class ChatTemplate:
    """Renders conversations, with each message in the spelling that the template reads. Get it by `ChatTemplate.of`."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        template = tokenizer.chat_template  # a tokenizer may have several, by name
        self.source: str = "\n".join(template.values()) if isinstance(template, dict) else template
        self._checked_outlines: set[Any] = set()

    @staticmethod
    def of(tokenizer: Any) -> "ChatTemplate":
        """Return a tokenizer's template, which remembers what its probes have found."""
        return _remembered_template(tokenizer, str(tokenizer.chat_template))

    def render(self, messages: Messages, variables: Variables = NO_VARIABLES, *, add_generation_prompt: bool) -> str:
        """Return a conversation as the template writes it, with the assistant's next turn begun if asked."""
        spelled = [self._spell(message) for message in messages]
        if any("tool_calls" in message for message in spelled) and self._id_style:
            spelled = with_call_ids(spelled, self._id_style)
        try:
            text = self._apply(spelled, variables, add_generation_prompt)
        except Exception as error:  # a template is a program, and may raise anything
            refusal = f"the chat template refuses this conversation ({first_line(error)})."
            raise UserError(refusal + self._advice_on_roles(spelled)) from None
        check_text(text, "the rendered conversation", MAX_RENDERED_CHARACTERS)  # a template may write any field
        return text

    def reads(self, name: str) -> bool:
        """Return whether the template's source mentions a variable or a field."""
        return re.search(rf"\b{re.escape(name)}\b", self.source) is not None

    def check_writes_all(self, messages: Messages, variables: Variables) -> None:
        """Refuse a conversation of which the template would leave out a message or a tool call."""
        outline = tuple(map(_outline_of, messages)), bool(variables.get("tools"))
        if outline in self._checked_outlines:
            return
        probe, descriptions = _marked_copy(messages)
        if messages[0]["role"] == "system" and self.writes_system_only_in_prompts:
            del descriptions[probe[0]["content"]]  # each turn that answers the user still follows it, as when served
        rendered = self.render(probe, variables, add_generation_prompt=messages[-1]["role"] != "assistant")
        written_markers = set(re.findall(rf"{MARKER}\d+x", rendered))
        for marker, description in descriptions.items():
            if marker not in written_markers:
                raise UserError(
                    f"the chat template leaves out {description}. Set model.chat_template to one that writes it, or "
                    "change the row."
                )
        if len(self._checked_outlines) < _MAX_REMEMBERED_OUTLINES:
            self._checked_outlines.add(outline)

    @cached_property
    def writes_system_only_in_prompts(self) -> bool:
        """Whether the system message is written only while the user's is the last, as by Mistral NeMo's template."""
        prompt = [{"role": "system", "content": f"{MARKER}System"}, _USER]
        answered = self._probe([*prompt, _ANSWER])
        is_dropped = MARKER in answered and f"{MARKER}System" not in answered
        return is_dropped and f"{MARKER}System" in self._probe(prompt, add_generation_prompt=True)

    @cached_property
    def writes_tool_schemas(self) -> bool:
        """Whether the template tells the model which tools there are."""
        return f"{MARKER}Tool" in self._probe([_USER], {"tools": [PROBE_TOOL]}, add_generation_prompt=True)

    @cached_property
    def writes_tools_of_system_message(self) -> bool:
        """Whether the template reads the tools from a field of the system message, as Phi-4-mini's does."""
        system = {"role": "system", "content": "Be brief.", "tools": json.dumps([PROBE_TOOL])}
        return f"{MARKER}Tool" in self._probe([system, _USER], add_generation_prompt=True)

    @cached_property
    def writes_tool_calls(self) -> bool:
        """Whether the template has a way to write the assistant's tool calls."""
        return MARKER in self._probe([_USER, self._spell(_CALL)])

    @cached_property
    def writes_text_beside_calls(self) -> bool:
        """Whether the template writes the text of a turn that also calls a tool. Llama 3's does not."""
        return f"{MARKER}Text" in self._probe([_USER, self._spell(_CALL | {"content": f"{MARKER}Text"})])

    def turn_end(self, eos_ids: Collection[int], with_calls: bool) -> TurnEnd:
        """Return how the template ends a turn of the assistant's that calls a tool, or one that does not."""
        return _remembered_turn_end(self, frozenset(eos_ids), with_calls and self.writes_tool_calls)

    def end_of_turn_ids(self, eos_ids: Collection[int]) -> frozenset[int]:
        """Return the tokens with which the template ends the assistant's turns. A base model's `eos_ids` lack them."""
        ends = (self.turn_end(eos_ids, with_calls) for with_calls in (False, True))
        return frozenset(end.token_id for end in ends if end.token_id is not None)

    def find_turn_end(self, eos_ids: frozenset[int], with_calls: bool) -> TurnEnd:
        """Work out what `turn_end` returns, from the text that follows the marker in a probe's last turn."""
        turn, next_message = (self._spell(_CALL), _RESULT) if with_calls else (_ANSWER, _USER)
        ending = self._probe([_USER, turn]).rpartition(MARKER)[2]
        continued = self._probe([_USER, turn, next_message]).rpartition(MARKER)[2]
        ids = self.tokenizer.encode(ending, add_special_tokens=False)
        if with_calls:
            plain_end = self.turn_end(eos_ids, with_calls=False)
            if plain_end.token_id in ids:
                return plain_end
            candidates = [token for token in ids if token in eos_ids]
            if plain_end.token_id is not None and not plain_end.is_next_turns:
                candidates += [token for token in ids if token in self._added_tokens][-1:]  # the others are the call's
        else:
            # What also stands before a next turn comes first: Phi-3 adds its EOS only at the end of a conversation.
            in_both = self.tokenizer.encode(commonprefix([ending, continued]), add_special_tokens=False)
            candidates = self._marks_among(in_both, eos_ids) + self._marks_among(ids, eos_ids)
        if candidates:
            return TurnEnd(candidates[0], ending.partition(self.tokenizer.convert_ids_to_tokens(candidates[0]))[2])

        # GLM's turns have no end of their own. Its models stop by writing the token that starts the next turn.
        next_ids = self.tokenizer.encode(continued.removeprefix(ending), add_special_tokens=False)
        return TurnEnd(next_ids[0], is_next_turns=True) if next_ids and next_ids[0] in eos_ids else TurnEnd()

    @cached_property
    def _added_tokens(self) -> dict[int, Any]:
        """The tokenizer's added tokens by id, without those that are only white space."""
        return {key: token for key, token in self.tokenizer.added_tokens_decoder.items() if token.content.strip()}

    def _marks_among(self, ids: list[int], eos_ids: Collection[int]) -> list[int]:
        """Return those of some ids that could end a turn: any EOS first, then special tokens, then other added ones."""
        added = [token for token in ids if token in self._added_tokens and token != self.tokenizer.unk_token_id]
        special = [token for token in added if self._added_tokens[token].special]
        return [token for token in ids if token in eos_ids] + special + added

    def _apply(self, messages: Messages, variables: Variables, add_generation_prompt: bool) -> str:
        return self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=add_generation_prompt, **variables
        )

    def _probe(
        self, messages: Messages, variables: Variables = NO_VARIABLES, add_generation_prompt: bool = False
    ) -> str:
        """Render messages as they are spelled, after a system message if the template insists. "" if it refuses."""
        for start in ([], [{"role": "system", "content": "Be brief."}]):
            try:
                return self._apply(start + messages, variables, add_generation_prompt)
            except Exception:
                continue
        return ""

    def _spell(self, message: Message) -> Message:
        """Return one of our messages with the role and the fields that this template reads."""
        if message["role"] in _ROLE_FALLBACKS and message["role"] not in self._rare_roles_written:
            message = message | {"role": _ROLE_FALLBACKS[message["role"]]}
        tagged_result = _TAGGED_RESULT.fullmatch(message["content"]) if message["role"] == "tool" else None
        if tagged_result and "<tool_response>" in self.source:  # which would wrap it a second time
            message = message | {"content": tagged_result[1].strip()}
        reasoning = message.get("reasoning_content")
        if reasoning and message["content"] and "tool_calls" in message and self._has_one_place_before_calls:
            text = f"{reasoning}\n\n{message['content']}"
            message = {key: value for key, value in message.items() if key != "reasoning_content"} | {"content": text}
        elif reasoning:
            message = message | dict.fromkeys(REASONING_FIELDS, reasoning)
        if "tool_calls" in message and self._wants_arguments_as_text:
            message = with_arguments_as_text(message)
        return message

    def _advice_on_roles(self, messages: Messages) -> str:
        """Return the way out for a refused conversation that has what the template never takes, or else ""."""
        roles = {message["role"] for message in messages}
        if "system" in roles and self._probe([_USER]) and not self._probe([_USER | {"role": "system"}, _USER]):
            return " It has no system role: move that text into the user's first message, or set model.chat_template."
        if "tool" in roles and not self.writes_tool_calls:
            return " It writes no tool calls: set model.chat_template to one that does."
        return ""

    @cached_property
    def _id_style(self) -> IdStyle | None:
        """The kind of id that the template needs on a tool call. None if any will do, or none."""

        def written_with(call_id: str) -> str:
            call = _probe_call(MARKER, name=f"{MARKER}Name") | {"id": call_id}
            return self._probe([_USER, self._spell(_CALL | {"tool_calls": [call]})])

        usual = written_with("probe1234")
        if "probe1234" not in usual:
            return None
        if f"{MARKER}Name" not in usual:
            return id_with_name
        return None if written_with("call_1") else nine_character_id

    @cached_property
    def _rare_roles_written(self) -> set[str]:
        """Those of the roles with a fallback that the template writes as they are."""
        probes = {role: [_USER, _ANSWER | {"content": "Hi"}, _ANSWER | {"role": role}] for role in _ROLE_FALLBACKS}
        probes["developer"] = [{"role": "developer", "content": MARKER}, _USER]
        return {role for role, probe in probes.items() if MARKER in self._probe(probe)}

    @cached_property
    def _wants_arguments_as_text(self) -> bool:
        """Whether a call's arguments must be JSON text: the template fails on an object, or prints Python's form."""
        with_object = self._probe([_USER, _CALL])
        return MARKER not in with_object or "{'probe_key'" in with_object

    @cached_property
    def _has_one_place_before_calls(self) -> bool:
        """Whether the template takes text or reasoning before a tool call, and refuses both. gpt-oss's does so."""
        both = _CALL | {"content": "Text"} | dict.fromkeys(REASONING_FIELDS, "Reasoning")
        if self._wants_arguments_as_text:
            both = with_arguments_as_text(both)
        return self.writes_text_beside_calls and not self._probe([_USER, both])


@lru_cache(maxsize=16)
def _remembered_template(tokenizer: Any, source: str) -> ChatTemplate:
    """Return one `ChatTemplate` for each tokenizer and source. A tokenizer's template can be replaced."""
    return ChatTemplate(tokenizer)


_remembered_turn_end = lru_cache(maxsize=64)(ChatTemplate.find_turn_end)


def with_arguments_as_text(message: Message) -> Message:
    """Return a message in which each tool call's arguments are JSON text."""
    calls = []
    for call in message["tool_calls"]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls}


def _outline_of(message: Message) -> tuple[str, bool, int]:
    """Return all about a message that decides whether a template writes it: role, any text, and the number of calls."""
    return message["role"], bool(message["content"]), len(message.get("tool_calls", ()))


def _marked_copy(messages: Messages) -> tuple[Messages, dict[str, str]]:
    """Return the messages with a marker for each text and each call's arguments, and what each marker stands for."""
    descriptions: dict[str, str] = {}

    def new_marker(description: str) -> str:
        marker = f"{MARKER}{len(descriptions)}x"
        descriptions[marker] = description
        return marker

    copies = []
    for number, message in enumerate(messages, 1):
        copy = {key: value for key, value in message.items() if key != "reasoning_content"}
        if "tool_calls" in message:
            copy["content"] = "Text" if message["content"] else ""  # some templates write calls only without text
            copy["tool_calls"] = []
            for call_number, call in enumerate(message["tool_calls"], 1):
                marker = new_marker(f"tool call {call_number} of message {number}")
                copy["tool_calls"].append(
                    call | {"function": _probe_call(marker, call["function"]["name"])["function"]}
                )
        else:
            copy["content"] = new_marker(f"message {number}, whose role is {message['role']}")
        copies.append(copy)
    return copies, descriptions
