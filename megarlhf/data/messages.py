"""The text and the conversations in a row's columns, checked and in one form, whichever tool's spelling they have."""

import json
import re
from typing import Any

from megarlhf.data.images import IMAGE_FIELDS
from megarlhf.data.limits import MAX_MESSAGES, MAX_TEXT_CHARACTERS, check_count
from megarlhf.data.tool_calls import read_tool_calls
from megarlhf.errors import UserError

# A message has text under `role` and `content`. The assistant's may also have text under `reasoning_content`, and a
# list under `tool_calls`. Other fields go to the chat template as they are.
Message = dict[str, Any]
Messages = list[Message]
Content = str | Messages  # raw text, or a conversation

IMAGE_MARKER = "<image>"  # stands for an image in a message's text
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
RESULT_ROLES = ("tool", "function", "ipython")  # of a message with a tool's result
# A message's flags for whether it is trained: OpenAI's, ms-swift's, LLaMA-Factory's, Axolotl's and slime's.
TRAINING_FLAGS = ("weight", "loss", "loss_scale", "loss_weight", "train", "training", "loss_mask", "step_loss_mask")
MASKING_FLAGS = ("mask", "masked")  # the other way around, as torchtune has it

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_TOOL_RESULT_ROLES = ("observation", "tool_response", "function_response")
_TOOL_CALL_ROLES = ("function_call", "tool_call")  # the message's text is the call, as JSON

_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING_PARTS = ("reasoning", "thinking")
_TOOL_CALL_PARTS = ("tool_call", "tool_use")
_IMAGE_PARTS = ("image", "image_url")
_LEADING_REASONING = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)


def read_content(value: Any, column: str) -> Content:
    """Return a column's text or messages, of which some must say something."""
    content = value if isinstance(value, str) else _read_messages(value, column)
    text = content if isinstance(content, str) else "".join(message["content"] for message in content)
    check_text(text, f"column {column!r}")
    if isinstance(content, str):
        is_empty = not content.strip()
    else:  # a blank turn with a flag may be one that is not trained
        is_empty = all(is_blank(message) and not _flags_of(message) for message in content)
    if is_empty:
        raise UserError(f"column {column!r} is empty. Fill it in, or remove the row.")
    return content


def read_prompt(value: Any, column: str) -> Content:
    """Return a prompt's text or messages, which may not end with the assistant's turn."""
    content = read_content(value, column)
    if not isinstance(content, str) and content[-1]["role"] == "assistant":
        raise UserError(f"column {column!r} ends with the assistant's turn, which the model is to write. Remove it.")
    return content


def read_response(value: Any, column: str) -> Messages:
    """Return the messages that follow a prompt, from a text of the assistant's, one message, or a list of them."""
    if not isinstance(value, str | list | dict):
        shown = json.dumps(value) if isinstance(value, bool | None) else repr(value)
        raise UserError(f"column {column!r} has {shown[:80]} for a response. Write it as text, or remove the row.")
    content = read_content([value] if isinstance(value, dict) else value, column)
    if isinstance(content, str):
        return [{"role": "assistant", "content": content}]
    if any(message.get("images") for message in content):
        raise UserError(f"column {column!r} has an image in a response. Only prompts may have them.")
    return content


def is_blank(message: Message) -> bool:
    """Return whether a message has no text, no reasoning and no tool call."""
    return not (message["content"].strip() or message.get("reasoning_content") or message.get("tool_calls"))


def as_messages(content: Content) -> Messages:
    """Return a conversation as it is, and a text as one message of the user's."""
    return [{"role": "user", "content": content}] if isinstance(content, str) else content


def words_of(content: Content) -> str:
    """Return the words of a text or a conversation, with no chat markers."""
    return content if isinstance(content, str) else "\n\n".join(message["content"] for message in content)


def count_images(content: Content) -> int:
    """Return the number of image markers in a prompt. In the assistant's turns they are only text."""
    return sum(
        message["content"].count(IMAGE_MARKER) for message in as_messages(content) if message["role"] != "assistant"
    )


def as_parts(messages: Any) -> Any:
    """Return messages with typed parts in place of text and image markers, as vision models' templates take them."""

    def typed_parts(message: Message) -> list[dict[str, str]]:
        text = message["content"]
        spans = [text] if message["role"] == "assistant" else filter(None, re.split(f"({IMAGE_MARKER})", text))
        typed = [{"type": "image"} if span == IMAGE_MARKER else {"type": "text", "text": span} for span in spans]
        return typed or [{"type": "text", "text": ""}]

    return [
        message | {"content": typed_parts(message)} if _has_text(message, "content") else message
        for message in messages
    ]


def check_text(text: str, what: str, limit: int = MAX_TEXT_CHARACTERS) -> None:
    """Refuse a text that is too long, or has a lone surrogate, which UTF-8 cannot hold. `what` names it."""
    if len(text) > limit:
        raise UserError(f"{what} has {len(text):,} characters, and the limit is {limit:,}. Shorten it.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UserError(f"{what} holds half of a surrogate pair, as when an emoji is cut. Remove it.") from None


def _read_messages(value: Any, column: str) -> Messages:
    """Return a column's list of messages, each checked and in our form."""
    if not isinstance(value, list):
        raise _not_messages_error(value, column)
    check_count(len(value), MAX_MESSAGES, f"messages in column {column!r}", "Shorten the conversation.")
    messages: Messages = []
    for number, entry in enumerate(value, 1):
        message = _with_role_and_content(entry)
        if message is None:
            raise _not_messages_error(entry, column, number)
        is_call = message["role"] in _TOOL_CALL_ROLES
        message = _read_message(message, column)
        if is_call and messages and messages[-1]["role"] == "assistant" and "reasoning_content" not in message:
            # Some tools write a turn's text and each of its calls as messages of their own.
            if _flags_of(message) != _flags_of(messages[-1]):
                raise UserError(
                    f"column {column!r} flags the tool call in message {number} otherwise than the rest of its turn, "
                    "and a turn is trained whole or not at all. Give both the same flag."
                )
            messages[-1]["tool_calls"] = messages[-1].get("tool_calls", []) + message.get("tool_calls", [])
        else:
            messages.append(message)
    return messages


def _flags_of(message: dict[str, Any]) -> dict[str, Any]:
    """Return those of a message's or a part's flags that say anything but the usual, which is to train on it."""
    flags = {name: message[name] for name in TRAINING_FLAGS if message.get(name) not in (None, "", 1)}
    return flags | {name: message[name] for name in MASKING_FLAGS if message.get(name)}


def _not_messages_error(value: Any, column: str, number: int | None = None) -> UserError:
    where = f" (message {number})" if number else ""
    return UserError(
        f"column {column!r} must be text, or a list of messages with text for 'role' and 'content', "
        f"not {repr(value)[:80]}{where}."
    )


def _with_role_and_content(entry: Any) -> Message | None:
    """Return a message without null fields, and with `role` and `content` for ShareGPT's `from` and `value`.

    Returns None for something that is no message.
    """
    if not isinstance(entry, dict):
        return None
    message = {key: value for key, value in entry.items() if value is not None}
    if _has_text(message, "from") and not (_has_text(message, "role") and "content" in message):
        speaker = message.pop("from")
        message["role"] = _SHAREGPT_ROLES.get(speaker.strip().lower(), speaker)
        if "value" in message:
            message["content"] = message.pop("value")
    if not _has_text(message, "role"):
        return None
    message["role"] = message["role"].strip().lower()
    is_tool_data = message["role"] in (*_TOOL_RESULT_ROLES, *_TOOL_CALL_ROLES, *RESULT_ROLES)
    may_lack_text = is_tool_data or any(message.get(key) for key in ("tool_calls", "function_call", *REASONING_FIELDS))
    if "content" not in message and _has_text(message, "refusal"):  # OpenAI's field for the text of a refusal
        message["content"] = message.pop("refusal")
    elif "content" not in message and may_lack_text:
        message["content"] = ""
    if is_tool_data and not _is_text_or_parts(message["content"]):
        message["content"] = json.dumps(message["content"], ensure_ascii=False, default=str)
    return message if _is_text_or_parts(message.get("content"), any_type=True) else None


def _is_text_or_parts(content: Any, any_type: bool = False) -> bool:
    """Return whether a message's content is text, or a list of typed parts: of types that we read, or of any."""
    if not isinstance(content, list):
        return isinstance(content, str)
    if any_type:
        return all(_has_text(part, "type") for part in content)
    known_types = (*_TEXT_PARTS, *_IMAGE_PARTS)
    return bool(content) and all(_has_text(part, "type") and part["type"] in known_types for part in content)


def _read_message(message: Message, column: str) -> Message:
    """Return a message with one of our roles, and with its text, reasoning and calls each in one field."""
    reasoning = [message.pop(field) for field in REASONING_FIELDS if field in message]
    calls = [message.pop(field) for field in ("tool_calls", "function_call") if field in message]
    if isinstance(message["content"], list):
        _take_typed_parts(message, reasoning, calls, column)

    if message["role"] in _TOOL_RESULT_ROLES:
        message["role"] = "tool"
    elif message["role"] in _TOOL_CALL_ROLES:
        call_text = message["content"]
        if thought := _LEADING_REASONING.match(call_text):
            reasoning.append(thought[1].strip())
            call_text = call_text[thought.end() :]
        calls.append(call_text)
        message |= {"role": "assistant", "content": ""}
    if message["role"] not in _ROLES:  # many templates would leave the message out without a word
        raise UserError(f"column {column!r} has the role {message['role'][:80]!r}. Choose from: {', '.join(_ROLES)}.")

    if not all(isinstance(text, str) for text in reasoning):
        raise UserError(f"column {column!r} has reasoning that is not text: {repr(reasoning)[:80]}.")
    if any(reasoning) and (thought := _LEADING_REASONING.match(message["content"])):  # it stands in both places
        reasoning = [*(text.strip() for text in reasoning), thought[1].strip()]
        message["content"] = message["content"][thought.end() :].lstrip()
    if reasoning_text := "\n\n".join(text for text in dict.fromkeys(reasoning) if text.strip()):
        message["reasoning_content"] = reasoning_text
    if tool_calls := [call for value in calls for call in read_tool_calls(value, column)]:
        message["tool_calls"] = tool_calls
    if message["role"] != "assistant" and (reasoning_text or tool_calls):
        raise UserError(
            f"column {column!r} has reasoning or tool calls in a {message['role']} message. Only the assistant's may."
        )
    return message


def _take_typed_parts(message: Message, reasoning: list[Any], calls: list[Any], column: str) -> None:
    """Turn a message's typed parts into text with image markers, and add the other parts to `reasoning` and `calls`.

    Images that the parts hold go under `images`. LLaMA-Factory keeps every kind of part under `value`.
    """
    text = ""
    images = []
    for part in message["content"]:
        part_type = part["type"]
        if message["role"] == "assistant" and _flags_of(part):
            raise UserError(f"column {column!r} has a flag on a part, and a turn is trained whole or not at all.")
        payload = next((part[key] for key in ("text", "value", part_type) if part.get(key) is not None), None)
        if part_type in _IMAGE_PARTS:
            text += IMAGE_MARKER
            if any(part.get(field) for field in IMAGE_FIELDS):
                images.append(part)
            elif part.get("value"):
                images.append({"image": part["value"]})
        elif part_type in _REASONING_PARTS:
            reasoning.append(payload)
        elif part_type in _TOOL_CALL_PARTS:
            calls.append(part if payload is None else payload)
        elif isinstance(payload, str) and (part_type in _TEXT_PARTS or _has_text(part, "text")):
            text += payload
        elif part_type in _TEXT_PARTS:
            raise UserError(f"column {column!r} has a part of type {part_type!r} with no text under 'text' or 'value'.")
        else:
            raise UserError(
                f"column {column!r} has a part of type {part_type[:80]!r}. Only text, reasoning, tool calls and images "
                "are read."
            )
    message["content"] = text
    if images:
        message["images"] = images


def _has_text(message: Any, *keys: str) -> bool:
    """Return whether a value is a dict with text under each of the keys."""
    return isinstance(message, dict) and all(isinstance(message.get(key), str) for key in keys)
