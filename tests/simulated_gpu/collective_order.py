"""Replaying the ranks' calls under NCCL's rules, which are stricter than gloo's.

Gloo lets a rank post a send and go on. Under NCCL a rank's calls run one after the other, and each blocks until its
peers have reached the matching one. So an order that finishes on gloo can hang on GPUs.
"""

from typing import NamedTuple


class Collective(NamedTuple):
    name: str
    group: str
    members: tuple[int, ...]
    sizes: tuple[tuple[int, str], ...]  # each tensor's elements and dtype, where all ranks must agree on them


class Message(NamedTuple):
    is_send: bool
    peer: int
    elements: int
    dtype: str


class Exchange(NamedTuple):
    """One `batch_isend_irecv`, whose messages all make progress at once; or one send or receive on its own."""

    group: str
    members: tuple[int, ...]
    messages: tuple[Message, ...]
    batched: bool


def check_order(traces):
    """Raise AssertionError unless every rank's list of calls would run to its end."""
    for rank, trace in enumerate(traces):
        _check_first_calls(rank, trace)
    replay = _Replay(traces)
    while sum(replay.advance(rank) for rank in range(len(traces))):
        pass
    stuck = [f"rank {rank} waits in {call}" for rank in range(len(traces)) if (call := replay.current(rank))]
    assert not stuck, "Under NCCL this would hang:\n" + "\n".join(stuck)


def _check_first_calls(rank, trace):
    """A group's first call makes its communicator, which needs all of its ranks."""
    started = set()
    for call in trace:
        if call.group not in started and isinstance(call, Exchange) and call.batched:
            assert len(call.members) <= 2, f"Rank {rank}'s first call on a group is not one of all its ranks: {call}"
        started.add(call.group)


class _Replay:
    def __init__(self, traces):
        self._traces = traces
        self._positions = [0] * len(traces)
        self._unmatched = {}  # by rank: the messages of its current exchange that have not met their other end

    def current(self, rank):
        trace, position = self._traces[rank], self._positions[rank]
        return trace[position] if position < len(trace) else None

    def advance(self, rank):
        """Let a rank finish its current call, or part of it. Return whether anything moved."""
        call = self.current(rank)
        if call is None:
            return False
        return self._advance_collective(call) if isinstance(call, Collective) else self._advance_exchange(rank, call)

    def _advance_collective(self, call):
        calls = [self.current(member) for member in call.members]
        if not all(isinstance(other, Collective) and other.group == call.group for other in calls):
            return False
        assert len(set(calls)) == 1, f"The ranks of a group make different calls: {calls}"
        for member in call.members:
            self._positions[member] += 1
        return True

    def _advance_exchange(self, rank, call):
        moved = rank not in self._unmatched
        mine = self._unmatched.setdefault(rank, list(call.messages))
        for message in list(mine):
            if message.peer not in self._unmatched or self.current(message.peer).group != call.group:
                continue
            theirs = self._unmatched[message.peer]
            # NCCL has no tags: the messages between two ranks pair up in their order.
            other = next((one for one in theirs if one.peer == rank and one.is_send != message.is_send), None)
            if other:
                assert other[2:] == message[2:], f"Rank {rank}'s {message} meets rank {message.peer}'s {other}"
                theirs.remove(other)
                mine.remove(message)
                moved = True
        if not mine:
            del self._unmatched[rank]
            self._positions[rank] += 1
        return moved or not mine
