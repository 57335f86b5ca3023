"""From text or a conversation to token ids, with the special tokens once each."""

from collections.abc import Collection, Sequence
from functools import cache
from typing import Any, NamedTuple

import jinja2

from megarlhf.data.image_tokens import ImageCodec
from megarlhf.data.messages import Content, Messages, words_of
from megarlhf.errors import UserError, first_line


class Codec(NamedTuple):
    """What a model brings to the reading of text."""

    tokenizer: Any
    vocab_size: int
    eos_ids: Collection[int]
    pad_id: int | None = None
    images: ImageCodec | None = None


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


def encode_response(
    tokenizer: Any, prompt: Content, prompt_ids: list[int], text: str, eos_ids: Collection[int]
) -> list[int]:
    """What a policy would sample after the prompt to give this text: as the template writes it, up to its EOS."""
    if isinstance(prompt, str):
        whole = encode_text(tokenizer, prompt + text)
    else:
        whole = encode_chat(tokenizer, _answered(prompt, text), open_turn=False)
        whole = whole[: len(whole) - max(len(closing(whole, eos_ids)) - 1, 0)]
    if whole[: len(prompt_ids)] == prompt_ids and len(whole) > len(prompt_ids):
        ids = whole[len(prompt_ids) :]
    else:  # a token spans the seam, or the template opens a turn otherwise than it writes a finished one
        ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    end = whole[-1] if whole and whole[-1] in eos_ids else tokenizer.eos_token_id
    return ids if end is None or ids[-1:] == [end] else [*ids, end]


def encode_for_scoring(tokenizer: Any, prompt: Content, text: str, limit: int | None = None) -> tuple[list[int], bool]:
    """What a reward model reads, in training and after it; and whether that had to lose its start to fit `limit`."""
    if isinstance(prompt, str):
        text = prompt + text
    elif tokenizer.chat_template:
        ids = encode_chat(tokenizer, _answered(prompt, text), open_turn=False)
        return (ids[-limit:], True) if limit and len(ids) > limit else (ids, False)
    else:
        text = f"{words_of(prompt)}\n\n{text}"
    ids = tokenizer.encode(text, verbose=False)
    if not limit or len(ids) <= limit:
        return ids, False
    tokenizer.truncation_side = "left"  # the response is what is judged
    return tokenizer.encode(text, truncation=True, max_length=limit), True


def without_pads(ids: list[int], pad: int | None) -> list[int]:
    """Transformers' classifiers read at the last token that is not their pad, even where the pad is EOS."""
    end = len(ids)
    while end > 1 and ids[end - 1] == pad:
        end -= 1
    return ids[:end]


def closing(ids: Sequence[int], eos_ids: Collection[int]) -> Sequence[int]:
    """The EOS with which a template ends the last turn, and the line break that may follow it."""
    return next((ids[-back:] for back in (1, 2) if len(ids) >= back and ids[-back] in eos_ids), [])


def chat_markers(tokenizer: Any, example: Messages) -> set[str]:
    """The special tokens that the template writes around the turns of a conversation."""
    written = set(encode_chat(tokenizer, [{**message, "content": "a"} for message in example], open_turn=True))
    added = tokenizer.added_tokens_decoder.items()
    return {token.content for index, token in added if token.special and index in written}


def _answered(prompt: Messages, text: str) -> Messages:
    return [*prompt, {"role": "assistant", "content": text}]


@cache
def _adds_bos(tokenizer: Any) -> bool:
    return tokenizer.bos_token_id is not None and tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
