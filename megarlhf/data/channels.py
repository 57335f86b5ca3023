"""Harmony, gpt-oss's format, in which a turn is several messages, each with a header that names its channel."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from megarlhf.data.turn_text import THINK, think_block

CHANNEL = "<|channel|>"
_START = "<|start|>"
_MESSAGE = "<|message|>"
_ENDS = ("<|end|>", "<|call|>", "<|return|>")
MARKS = (_START, CHANNEL, "<|constrain|>", _MESSAGE, *_ENDS)

_BOUNDARY = re.compile("|".join(map(re.escape, (_START, *_ENDS))))
_ANY_MARK = re.compile("|".join(map(re.escape, MARKS)))
_AUTHOR = re.compile(r"\s*(?!to=)([^\s<]*)")
_CHANNEL_NAME = re.compile(rf"{re.escape(CHANNEL)}\s*(\w*)")
_RECIPIENT = re.compile(r"\bto=([^\s<]*)")


class ChannelMessage(NamedTuple):
    """One message of a harmony text."""

    author: str
    channel: str  # `analysis` is reasoning
    recipient: str | None  # a tool, if the assistant calls one
    body: str
    is_closed: bool  # another mark follows it


def split_messages(text: str) -> list[ChannelMessage]:
    """Return the messages of a response, whose first header the generation prompt has begun. Any text has some."""
    pieces = _BOUNDARY.split(text)
    return [_read_message(piece, number < len(pieces)) for number, piece in enumerate(pieces, 1) if piece.strip()]


def plain_text(messages: Iterable[ChannelMessage]) -> str:
    """Return messages as other models write them: reasoning between think tags, and no headers on the answer.

    A call, and a message that is not the assistant's, follow a line that says whose they are.
    """
    paragraphs = []
    for message in messages:
        body = _ANY_MARK.sub("", message.body)
        if message.author != "assistant":
            paragraphs.append(f"{message.author}\n{body}")
        elif message.recipient is not None:
            paragraphs.append(f"to={message.recipient}\n{body}")
        elif message.channel == "analysis":
            paragraphs.append(think_block(body).rstrip() if message.is_closed else f"{THINK.start}\n{body}")
        elif body:
            paragraphs.append(body)
    return "\n\n".join(paragraphs)


def _read_message(text: str, is_closed: bool) -> ChannelMessage:
    """Read the text between two boundaries. With no mark of a header, it is all body, and the assistant's."""
    header, has_body, body = text.partition(_MESSAGE)
    if not has_body and CHANNEL not in header:
        is_bare_header = text.strip() == "assistant"
        return ChannelMessage("assistant", "", None, "" if is_bare_header else text, is_closed)
    author = _AUTHOR.match(header)
    channel = _CHANNEL_NAME.search(header)
    recipient = _RECIPIENT.search(header)
    return ChannelMessage(
        author=author[1] if author and author[1] else "assistant",
        channel=channel[1] if channel else "",
        recipient=recipient[1] if recipient else None,
        body=body,
        is_closed=is_closed,
    )
