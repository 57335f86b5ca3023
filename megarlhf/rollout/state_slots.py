"""Which state slot of the KV cache each sequence has. No tensors here.

A slot holds all that a sequence caches at a fixed size: a recurrent layer's state, and a sliding window's last tokens.
Unlike a prompt's blocks it cannot be shared, since decoding overwrites it. So each response starts with a copy.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field

NUM_RESERVED_SLOTS = 2  # after the sequences' own: the spare slot, and the null slot


@dataclass
class StateMoves:
    """How the sequences that start with one prefill get their prompts' states."""

    prompt_slots: dict[Hashable, int] = field(default_factory=dict)  # by request, where the prefill writes its state
    copies: list[tuple[int, int]] = field(default_factory=list)  # from slot to slot, all at once, after the prefill


class StateSlots:
    """Hands out the slots.

    A prompt's state goes straight to the responses that start with its prefill. Its others may start later, so the last
    prompt's state is also kept in a spare slot. One is enough, since responses start in order.
    """

    def __init__(self, num_states: int) -> None:
        self._free = list(range(num_states))
        self._spare = num_states
        self._request_in_spare: Hashable = None
        self._moves = StateMoves()

    @property
    def has_free(self) -> bool:
        """Whether another sequence can get a slot."""
        return bool(self._free)

    def needs_prefill(self, request: Hashable) -> bool:
        """Return whether no slot has a prompt's state, nor gets it from the prefill that is being put together."""
        return request is not self._request_in_spare and request not in self._moves.prompt_slots

    def allocate(self) -> int:
        """Return a slot for a preempted sequence, which its own prefill fills."""
        return self._free.pop()

    def allocate_with_prompt(self, request: Hashable) -> int:
        """Return a slot for a new sequence, and plan how its prompt's state gets there."""
        slot = self.allocate()
        if self.needs_prefill(request):
            self._moves.prompt_slots[request] = slot
        else:
            self._moves.copies.append((self._moves.prompt_slots.get(request, self._spare), slot))
        return slot

    def take_moves(self) -> StateMoves:
        """Return what has been planned since the last call."""
        moves = self._moves
        self._moves = StateMoves()
        if moves.prompt_slots:
            self._request_in_spare, slot = next(reversed(moves.prompt_slots.items()))
            moves.copies.append((slot, self._spare))
        return moves

    def free(self, slot: int) -> None:
        """Take a slot back."""
        self._free.append(slot)
