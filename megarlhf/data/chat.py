"""From text or a conversation to token ids, with the special tokens once each."""

from functools import cache
from typing import Any

import jinja2

from megarlhf.errors import UserError, first_line

Messages = list[dict[str, Any]]


def encode_text(tokenizer: Any, text: str) -> list[int]:
    """Raw text, behind one BOS if the tokenizer adds one. No EOS: the text is to be continued."""
    ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    if _adds_bos(tokenizer) and ids[:1] != [tokenizer.bos_token_id]:
        return [tokenizer.bos_token_id, *ids]
    return ids


def encode_chat(tokenizer: Any, messages: Messages, *, open_turn: bool) -> list[int]:
    """One render of the whole conversation. The template alone writes the special tokens."""
    try:
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=open_turn)
    except jinja2.TemplateError as error:
        raise UserError(f"the chat template refuses this conversation ({first_line(error)}).") from None
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)


def chat_markers(tokenizer: Any, example: Messages) -> set[str]:
    """The special tokens that the template writes around the turns of a conversation."""
    written = set(encode_chat(tokenizer, [{**message, "content": "a"} for message in example], open_turn=True))
    added = tokenizer.added_tokens_decoder.items()
    return {token.content for index, token in added if token.special and index in written}


@cache
def _adds_bos(tokenizer: Any) -> bool:
    return tokenizer.bos_token_id is not None and tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
