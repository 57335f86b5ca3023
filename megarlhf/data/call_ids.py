"""The ids of tool calls, for the chat templates that need a certain kind. Data sets have any kind, or none."""

import re
from collections.abc import Callable

from megarlhf.data.messages import RESULT_ROLES, Messages

# Given a call's own id or "", its tool's name and its index in the conversation, returns the id to write.
IdStyle = Callable[[str, str, int], str]

NINE_CHARACTERS = re.compile(r"[A-Za-z0-9]{9}")
NAME_AND_INDEX = re.compile(r"functions\.(?P<name>[\w.-]{1,128}):[0-9]{1,9}")


def nine_character_id(given: str, name: str, index: int) -> str:
    """Return an id of nine letters and digits, on which Mistral's templates insist."""
    return given if NINE_CHARACTERS.fullmatch(given) else f"call{index + 1:05}"


def id_with_name(given: str, name: str, index: int) -> str:
    """Return an id that names the tool, which is all that does so in Kimi-K2's calls."""
    match = NAME_AND_INDEX.fullmatch(given)
    return given if match and match["name"] == name else f"functions.{name}:{index}"


def with_call_ids(messages: Messages, style: IdStyle) -> Messages:
    """Return a conversation with an id of this style on each call, and on each result that of its call.

    A result belongs to the call whose id it has or, failing that, to the turn's first call that has no result yet.
    """
    restyled = []
    num_calls = 0
    unanswered: list[tuple[str, str]] = []  # the last turn's calls, by their old ids and their new ones
    for message in messages:
        if "tool_calls" in message:
            calls = []
            unanswered = []
            for call in message["tool_calls"]:
                old_id = str(call.get("id", ""))
                new_id = style(old_id, call["function"]["name"], num_calls)
                calls.append(call | {"id": new_id})
                unanswered.append((old_id, new_id))
                num_calls += 1
            message = message | {"tool_calls": calls}
        elif message["role"] in RESULT_ROLES and unanswered:
            old_id = str(message.get("tool_call_id", ""))
            position = next((at for at, (call_id, _) in enumerate(unanswered) if call_id == old_id), 0)
            message = message | {"tool_call_id": unanswered.pop(position)[1]}
        restyled.append(message)
    return restyled
