"""The text that a model must write, after the generation prompt, to give one logged turn of the assistant's.

It is what the chat template writes for that turn at the end of a conversation, corrected in the ways in which that is
not what a served model writes: the template may strip the reasoning, or open a finished turn otherwise than a new one.
"""

import re
from collections.abc import Collection
from os.path import commonprefix
from typing import NamedTuple

from megarlhf.data.chat_template import MARKER, ChatTemplate, Variables
from megarlhf.data.messages import Message, Messages
from megarlhf.errors import UserError


class ThinkTags(NamedTuple):
    """The marks around a model's reasoning."""

    start: str
    end: str


THINK = ThinkTags("<think>", "</think>")  # what data sets use, and most models
MISTRAL_THINK = ThinkTags("[THINK]", "[/THINK]")
OTHER_THINK_TAGS = (
    ThinkTags("<|channel>thought", "<channel|>"),
    MISTRAL_THINK,
    ThinkTags("<seed:think>", "</seed:think>"),
)
_TEXT_MARKER = "QzTurnText"
_SHORTEST_CONTEXT: Messages = [{"role": "user", "content": "Hello"}]
_TAIL_CHARACTERS = 200  # of a generation prompt, in which its think tags are looked for


class _Opening(NamedTuple):
    """The think tags with which a generation prompt ends."""

    text: str = ""
    is_open: bool = False  # the model starts within its reasoning, and must close it
    is_closed: bool = False  # the model is told not to reason


class TurnParts(NamedTuple):
    """A turn's reasoning and its other text, wherever the message keeps them."""

    reasoning: str
    text: str
    inline_block: str  # the reasoning with its tags, as it stands at the start of the message's content; else ""


def think_block(reasoning: str, tags: ThinkTags = THINK) -> str:
    """Return reasoning between its tags, as it stands before a turn's text."""
    return f"{tags.start}\n{reasoning.strip()}\n{tags.end}\n\n"


class TurnWriter:
    """Writes the assistant's turns for one chat template."""

    def __init__(self, template: ChatTemplate, eos_ids: Collection[int]) -> None:
        self._template = template
        self._eos_ids = eos_ids
        self._tags = next((tags for tags in OTHER_THINK_TAGS if tags.end in template.source), THINK)
        start, end = map(re.escape, self._tags)
        self._opening_pattern = re.compile(rf"(?:(?:{start}\s*)?(?P<end>{end})|{start})\s*$")
        self._empty_block = re.compile(rf"\s*(?:{start})?\s*{end}\s*")

    def write(self, context: Messages, context_text: str, message: Message, variables: Variables) -> str:
        """Return what follows `context_text`, the rendered `context`, up to any token that ends the turn."""
        opening = self._opening_of(context, context_text)
        turn = split_reasoning(message, self._template)
        if turn.reasoning and opening.is_closed:
            raise UserError(
                "the assistant's turn has reasoning, and the chat template's generation prompt tells the model not to "
                "reason. Turn that on in data.chat_template_kwargs, as with '{enable_thinking: true}', or remove it."
            )

        for spelling in self._spellings(message, turn):
            written = self._render_after(context, context_text, opening, spelling, variables)
            if self._is_faithful(written, turn, message, opening):
                return written

        # The template's own text lacks something. So it gets a marker in place of the text, and the rest is added.
        text = turn.text.strip()
        marked = {key: value for key, value in message.items() if key != "reasoning_content"}
        marked["content"] = _TEXT_MARKER if text else ""
        body = self._without_empty_block(self._render_after(context, context_text, opening, marked, variables))
        added = self._reasoning_to_write(turn, opening)
        if text and _TEXT_MARKER not in body and "tool_calls" in message:
            added += f"{text}\n\n"
        elif text and _TEXT_MARKER not in body:
            raise _cannot_write_error("the text")
        if added and not self._text_follows_header(variables):
            raise _cannot_write_error("the reasoning, or the text beside a tool call,")
        return added + body.replace(_TEXT_MARKER, turn.text)

    def _without_empty_block(self, written: str) -> str:
        """Return a turn without the think tags at its start, if nothing is between them."""
        empty_block = self._empty_block.match(written)
        return written[empty_block.end() :] if empty_block else written

    def _text_follows_header(self, variables: Variables) -> bool:
        """Return whether a turn's text comes right after the generation prompt, so that more can be put in front."""
        written = self._as_first_turn({"role": "assistant", "content": _TEXT_MARKER}, variables)
        return self._without_empty_block(written).lstrip().startswith(_TEXT_MARKER)

    def _opening_of(self, context: Messages, context_text: str) -> _Opening:
        """Return the think tags at the end of the generation prompt."""
        match = self._opening_pattern.search(context_text[-_TAIL_CHARACTERS:])
        last_words = context[-1]["content"].strip()
        if not match or (last_words and context_text.rstrip().endswith(last_words)):  # then they are the user's
            return _Opening()
        return _Opening(match[0], is_open=not match["end"], is_closed=bool(match["end"]))

    def _spellings(self, message: Message, turn: TurnParts) -> list[Message]:
        """Return the forms in which the template may write the whole turn, the likeliest first."""
        if not turn.inline_block.rstrip().endswith(THINK.end):
            return [message]
        in_field = message | {"content": turn.text, "reasoning_content": turn.reasoning}
        if self._tags != THINK:
            return [in_field]
        return [message, in_field] if THINK.end in self._template.source else [in_field, message]

    def _render_after(
        self, context: Messages, context_text: str, opening: _Opening, message: Message, variables: Variables
    ) -> str:
        """Return the template's text for `message` as the last turn, from where the generation prompt has left off."""
        whole = self._template.render([*context, message], variables, add_generation_prompt=False)
        if whole.startswith(context_text):
            written = whole[len(context_text) :]
        else:
            written = self._after_header(context, opening, message, variables)
            if opening.is_closed:
                written = self._without_empty_block(written)
        if opening.is_open and written.lstrip().startswith(self._tags.start):
            written = written.lstrip().removeprefix(self._tags.start).lstrip()
        return written.removesuffix(self._template.turn_end(self._eos_ids, "tool_calls" in message).trailer)

    def _after_header(self, context: Messages, opening: _Opening, message: Message, variables: Variables) -> str:
        """Return a last turn without the header that names its role, if the template does not just append it.

        The earlier turns may then be written differently too, so a marker at the end of the context finds the place.
        """
        marked = [*context[:-1], context[-1] | {"content": context[-1]["content"] + MARKER}]
        served = self._template.render(marked, variables, add_generation_prompt=True).partition(MARKER)[2]
        finished = self._template.render([*marked, message], variables, add_generation_prompt=False).partition(MARKER)[
            2
        ]
        header = served.removesuffix(opening.text)
        if not finished.startswith(header) and "tool_calls" in message and context != _SHORTEST_CONTEXT:
            # DeepSeek's template writes the header and the text of only a conversation's first turn with calls.
            return self._as_first_turn(message, variables)
        if not finished.startswith(header):
            header = commonprefix([header, finished])
            if header.rfind("<") > header.rfind(">"):  # two different marks that start alike
                header = header[: header.rfind("<")]
        return finished[len(header) :]

    def _as_first_turn(self, message: Message, variables: Variables) -> str:
        """Return a turn without its header, as the template writes it at the start of a conversation."""
        served = self._template.render(_SHORTEST_CONTEXT, variables, add_generation_prompt=True)
        return self._after_header(_SHORTEST_CONTEXT, self._opening_of(_SHORTEST_CONTEXT, served), message, variables)

    def _is_faithful(self, written: str, turn: TurnParts, message: Message, opening: _Opening) -> bool:
        """Return whether a text holds the turn's reasoning and then its text, with the reasoning closed once."""
        if turn.text.strip() and "tool_calls" in message and not self._template.writes_text_beside_calls:
            return False
        if not _contains(written, turn.reasoning, turn.text):
            return False
        repeats = str(message.get("tool_calls", "")).count(turn.reasoning.strip()) if turn.reasoning else 0
        if repeats and written.count(turn.reasoning.strip()) <= repeats:  # what was found is part of a call
            return False
        if not (turn.inline_block or opening.is_open):
            return True
        num_ends = written.count(self._tags.end) - turn.text.count(self._tags.end)
        if opening.is_closed or (turn.inline_block and THINK.end not in turn.inline_block):  # or the log was cut
            return num_ends == 0
        return num_ends == 1 if opening.is_open else num_ends <= 1

    def _reasoning_to_write(self, turn: TurnParts, opening: _Opening) -> str:
        """Return the reasoning with the tags that the generation prompt has not written."""
        if opening.is_closed:
            return ""
        if turn.inline_block and self._tags == THINK:
            block = turn.inline_block
        elif turn.reasoning:
            block = think_block(turn.reasoning, self._tags)
        elif opening.is_open:
            return f"\n{self._tags.end}\n\n" if opening.text.endswith("\n") else self._tags.end
        else:
            return ""
        return block.lstrip().removeprefix(self._tags.start).lstrip() if opening.is_open else block


def split_reasoning(message: Message, template: ChatTemplate) -> TurnParts:
    """Return a turn's reasoning, from its own field or from the start of the content, and the rest of the content.

    Inline reasoning may lack its end tag, if the log was cut. Where the template knows the tags, it may also lack its
    start tag, which was in the prompt.
    """
    content = message["content"]
    if "reasoning_content" in message:
        return TurnParts(message["reasoning_content"], content, "")
    before, end_tag, after = content.partition(THINK.end)
    has_start_tag = before.lstrip().startswith(THINK.start)
    if not has_start_tag and (not end_tag or THINK.start in before or THINK.end not in template.source):
        return TurnParts("", content, "")
    text = after.lstrip()
    return TurnParts(before.lstrip().removeprefix(THINK.start).strip(), text, content[: len(content) - len(text)])


def _cannot_write_error(what: str) -> UserError:
    return UserError(
        f"the chat template has no place for {what} in the assistant's turn. Set model.chat_template to one that does."
    )


def _contains(written: str, *texts: str) -> bool:
    """Return whether some texts stand in another, in order. White space does not count, since templates trim it."""
    *earlier, last = texts
    if not any(earlier) and last.strip() in written:  # nearly every turn, and no copies are needed
        return True
    rest = "".join(written.split())
    for text in texts:
        if squeezed := "".join(text.split()):
            _, found, rest = rest.partition(squeezed)
            if not found:
                return False
    return True
