"""From a response's tokens to the text that rewards, environments and logs read.

That text has no special tokens. Where those are all that parts a model's reasoning from its answer, think tags take
their place, so that a reward function reads every model alike.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from megarlhf.data import channels
from megarlhf.data.turn_text import OTHER_THINK_TAGS, THINK


class ResponseDecoder:
    """Decodes the responses of one tokenizer. Get it by `response_decoder`."""

    def __init__(self, tokenizer: Any, kept_tokens: frozenset[str]) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        special = {token.content: token_id for token_id, token in added.items() if token.special}
        self._has_channels = channels.CHANNEL in special
        self._think_tags = [tags for tags in OTHER_THINK_TAGS if special.keys() >= set(tags)]
        kept = {*kept_tokens, *(tag for tags in self._think_tags for tag in tags)}
        if self._has_channels:
            kept.update(channels.MARKS)
        self._skipped_ids = {token_id for text, token_id in special.items() if text not in kept}

    def decode(self, tokens: Sequence[int]) -> str:
        """Return the text of a response, or of one of its turns, which is given without its final EOS."""
        shown = [token for token in tokens if token not in self._skipped_ids]
        text = self._tokenizer.decode(shown, skip_special_tokens=False, clean_up_tokenization_spaces=False)
        for tags in self._think_tags:
            text = text.replace(tags.start, THINK.start).replace(tags.end, THINK.end)
        if self._has_channels:
            return channels.plain_text(channels.split_messages(text))
        return text


@lru_cache(maxsize=8)
def response_decoder(tokenizer: Any, kept_tokens: frozenset[str] = frozenset()) -> ResponseDecoder:
    """Return a tokenizer's decoder of responses. `kept_tokens` are special tokens that stay in the text."""
    return ResponseDecoder(tokenizer, kept_tokens)
