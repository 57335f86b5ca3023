"""Where the sequences of a decoding step have their cached tokens."""

from typing import NamedTuple

import torch
from torch import Tensor

from megarlhf.rollout.scheduler import BLOCK_SIZE


class DecodeState(NamedTuple):
    """The inputs of a decoding step, on the device, with one entry for each sequence.

    A sequence's block table lists its prompt's blocks, then its own, then the null block. An offset counts tokens
    along that table. With blocks of 4 tokens, `num_prefilled=6` and `num_generated=2`:

        P P P P | P P . . | G G N . | . . . .     P: prefilled, G: fed in earlier steps, N: fed now, `.`: masked

    The first G is the prompt's last token, which prefill holds back. N is the last of the `num_generated` tokens.
    """

    tokens: Tensor  # the token to feed
    num_prefilled: Tensor  # tokens in the prompt's blocks
    num_generated: Tensor  # tokens in the sequence's own blocks, before the one to feed
    block_table: Tensor  # `[num_seqs, max_blocks]`
    first_position: Tensor  # the position id of the first token in the sequence's own blocks
    state_slots: Tensor
    block_size: int = BLOCK_SIZE

    def own_blocks_offset(self) -> Tensor:
        """Return the offset at which each sequence's own blocks start."""
        return (self.num_prefilled + self.block_size - 1) // self.block_size * self.block_size

    def slot_mapping(self) -> Tensor:
        """Return the slot to which each sequence's token is written."""
        offsets = self.own_blocks_offset() + self.num_generated
        blocks = self.block_table.gather(1, offsets[:, None] // self.block_size)[:, 0]
        return blocks * self.block_size + self.num_generated % self.block_size

    def slots(self) -> Tensor:
        """Return the slot at each offset of each sequence, `[num_seqs, max_blocks * block_size]`."""
        within_block = torch.arange(self.block_size, device=self.block_table.device)
        return (self.block_table[:, :, None] * self.block_size + within_block).flatten(1)

    def visible(self) -> Tensor:
        """Return which offsets each sequence attends to, `[num_seqs, max_blocks * block_size]`."""
        offsets = torch.arange(self.block_table.shape[1] * self.block_size, device=self.block_table.device)
        own_offsets = offsets - self.own_blocks_offset()[:, None]
        in_prompt = offsets < self.num_prefilled[:, None]
        in_response = (own_offsets >= 0) & (own_offsets <= self.num_generated[:, None])
        return in_prompt | in_response

    def ring_slot_mapping(self, window: int) -> Tensor:
        """Return the slot to which each sequence's token is written in a layer with a sliding window."""
        return self.state_slots * window + (self.num_prefilled + self.num_generated) % window

    def in_ring(self, window: int) -> "DecodeState":
        """Return how a layer with a sliding window reads its cache: each sequence has one block, in any order."""
        return self._replace(
            num_prefilled=torch.zeros_like(self.num_prefilled),
            num_generated=(self.num_prefilled + self.num_generated).clamp(max=window - 1),
            block_table=self.state_slots[:, None],
            block_size=window,
        )
