"""Where a response ends: at an EOS, at a stop id, or with the token that completes a stop string in its text.

A response's text is its own tokens, decoded, without the special tokens that no stop string spells out. The decision
depends on those tokens alone, so it is the same at any layout and burst size, and after a preemption.
"""

from collections.abc import Collection, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any

from megarlhf.data.response_text import response_decoder
from megarlhf.models.pretrained import Pretrained
from megarlhf.rollout.sampling import SamplingParams
from megarlhf.weights.tokenizer import special_tokens_of

_PARTIAL_CHARACTER = "\N{REPLACEMENT CHARACTER}"  # what a tokenizer decodes some of a character's bytes to
_MAX_CHARACTER_BYTES = 4  # in UTF-8


class StopChecker:
    """Says whether a response has ended before its length limit, and gives the text of a finished one."""

    def __init__(self, model: Pretrained, sampling: SamplingParams) -> None:
        self._tokenizer = model.tokenizer
        self._eos_ids = model.eos_ids
        self.final_ids = frozenset([*model.eos_ids, *sampling.stop_token_ids])
        self._strings = _stop_strings(model.tokenizer, sampling.stop) if sampling.stop else None

    def stops(self, tokens: Sequence[int]) -> bool:
        """Return whether a response ends with its last token, given that it has not ended with an earlier one."""
        if tokens[-1] in self.final_ids:
            return True
        return self._strings is not None and self._strings.completed_by_last(tokens)

    def text_of(self, tokens: Sequence[int]) -> str:
        """Return a finished response's text. It has the whole token that completed a stop string, but no EOS."""
        if tokens[-1] in self._eos_ids:
            tokens = tokens[:-1]
        kept_tokens = self._strings.special_tokens if self._strings else frozenset()
        return response_decoder(self._tokenizer, kept_tokens).decode(tokens)


class StopStrings:
    """Finds stop strings in a growing response, at a cost per token that does not depend on its length.

    Most tokens lack the last character of every stop string, and cost one look-up. For the others, the last few tokens
    are decoded. Only if those hold a stop string is the whole response decoded, to confirm it.
    """

    def __init__(self, tokenizer: Any, strings: Collection[str]) -> None:
        self._tokenizer = tokenizer
        self._strings = strings
        special = special_tokens_of(tokenizer)
        # Those that a stop string spells out, and which are therefore part of the text.
        self.special_tokens = frozenset(text for text in special.values() if any(text in string for string in strings))
        self._skipped_ids = {token_id for token_id, text in special.items() if text not in self.special_tokens}
        self._last_characters = {string[-1] for string in strings}
        if not all(character.isascii() for character in self._last_characters):
            self._last_characters.add(_PARTIAL_CHARACTER)
        self._may_complete: dict[int, bool] = {}  # by token id, filled as tokens are seen
        # A token is at least a byte. One more is needed, since a decoder may strip the space in front of the first.
        self._tail_length = max(len(string.encode()) for string in strings) + 1

    def decode(self, tokens: Sequence[int]) -> str:
        """Return the text in which stop strings are looked for."""
        kept = [token for token in tokens if token not in self._skipped_ids]
        return self._tokenizer.decode(kept, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def completed_by_last(self, tokens: Sequence[int]) -> bool:
        """Return whether the last of a response's tokens completes a stop string."""
        token = tokens[-1]
        if token not in self._may_complete:
            # Twice, to also get the space that a decoder puts in front of a token only if it follows another.
            self._may_complete[token] = not self._last_characters.isdisjoint(self.decode([token, token]))
        if not self._may_complete[token]:
            return False
        return self._occur_in(self._decode_tail(tokens)) and self._occur_in(self.decode(tokens))

    def _occur_in(self, text: str) -> bool:
        return any(string in text for string in self._strings)

    def _decode_tail(self, tokens: Sequence[int]) -> str:
        """Decode enough of the last tokens to hold any stop string, from the start of a character if one is near.

        SentencePiece's byte fallback garbles a whole run of byte tokens that starts within a character.
        """
        newest_first = (token for token in reversed(tokens) if token not in self._skipped_ids)
        tail = list(islice(newest_first, self._tail_length))[::-1]
        text = self.decode(tail)
        for earlier_token in islice(newest_first, _MAX_CHARACTER_BYTES - 1):
            if not text.startswith(_PARTIAL_CHARACTER):
                break
            tail.insert(0, earlier_token)
            text = self.decode(tail)
        return text


@lru_cache(maxsize=1)
def _stop_strings(tokenizer: Any, strings: tuple[str, ...]) -> StopStrings:
    """Return the same `StopStrings` for every rollout of a run, so that it decodes each token id only once."""
    return StopStrings(tokenizer, strings)
