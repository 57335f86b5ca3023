"""A response: its tokens, which of them are trained on, and what is known of the policy that wrote them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np


class Branch(NamedTuple):
    """Where a side branch of a response lies among its tokens, and where it leaves the trunk."""

    start: int  # the index of its first token; it runs to the next branch's start, or to the end
    fork: int  # it follows the prompt and so many of the trunk's tokens


class PolicySpan(NamedTuple):
    """A stretch of a response that one version of our policy has sampled, within one training step."""

    start: int  # the index of its first token; it runs to the next span's start, or to the end
    version: int  # the number of optimizer steps that the policy had taken


@dataclass(frozen=True, eq=False)
class Response(Sequence[int]):
    """The tokens that follow a prompt. It reads as a sequence of token ids, and each array has an entry per token.

    A token outside the loss mask, such as a tool's result, is context only: later tokens attend to it, but no head
    runs for it. So per-token tensors (log-probs, values, advantages) hold the trained tokens and no others.

    A chat template may write a turn in one way when it is new, and in another once it is history: Qwen3's removes the
    reasoning. Such a conversation is a tree. `tokens` starts with the *trunk*, which is the conversation as its last
    turn sees it. Then come the `branches`: the earlier turns as they were new, each attending to a start of the trunk.
    """

    ids: list[int] | np.ndarray  # a sampled response has an array, which takes a tenth of a list's memory
    loss_mask: np.ndarray | None = None  # true for the tokens that are trained on; None trains on all
    log_probs: np.ndarray | None = None  # under the policy that wrote each token; NaN or None where unknown
    policy_spans: tuple[PolicySpan, ...] = ()  # none if that policy is not ours
    branches: tuple[Branch, ...] = ()

    def __post_init__(self) -> None:
        for name in ("loss_mask", "log_probs"):
            values = getattr(self, name)
            if values is not None and len(values) != len(self.ids):
                raise ValueError(f"A response of {len(self.ids)} tokens has {len(values)} entries in {name}.")
        if self.loss_mask is not None and self.loss_mask.dtype != bool:
            raise ValueError(f"A loss mask holds booleans, not {self.loss_mask.dtype}.")
        if self.loss_mask is not None and not self.loss_mask.any():
            raise ValueError("A loss mask must keep at least one token, to which the response's reward can go.")

    @classmethod
    def of(cls, tokens: Sequence[int]) -> "Response":
        """Return a response as it is, and plain token ids as a response in which every token is trained."""
        return tokens if isinstance(tokens, Response) else cls(list(tokens))

    @classmethod
    def sampled(cls, ids: np.ndarray, log_probs: np.ndarray, policy_spans: tuple[PolicySpan, ...]) -> "Response":
        """Return a response of our own policy. The tokens without a log-prob are replies, and are not trained."""
        is_reply = np.isnan(log_probs)
        return cls(ids, ~is_reply if is_reply.any() else None, log_probs, policy_spans)

    @property
    def tokens(self) -> list[int]:
        """The token ids, as a list. Do not change it."""
        return self[:] if isinstance(self.ids, np.ndarray) else self.ids

    @cached_property
    def num_trained(self) -> int:
        """The number of tokens in the loss mask."""
        return len(self.ids) if self.loss_mask is None else int(self.loss_mask.sum())

    @property
    def trunk(self) -> list[int]:
        """The tokens before the first branch, which for most responses is all."""
        return self[: self.trunk_length]

    @property
    def trunk_length(self) -> int:
        """The number of tokens in the trunk."""
        return self.branches[0].start if self.branches else len(self.ids)

    @property
    def num_inputs(self) -> int:
        """The number of tokens that a model is fed. The last of the trunk and of each branch is only predicted."""
        return len(self.ids) - 1 - len(self.branches)

    def branch_spans(self) -> list[tuple[int, slice]]:
        """Return each branch's fork, and its slice of `tokens`."""
        bounds = [*(branch.start for branch in self.branches), len(self.ids)]
        return [(branch.fork, slice(branch.start, bounds[index + 1])) for index, branch in enumerate(self.branches)]

    def only_trained(self, per_token: np.ndarray) -> np.ndarray:
        """Return the entries of a per-token array that belong to trained tokens."""
        return per_token if self.loss_mask is None else per_token[self.loss_mask]

    def trained_log_probs(self) -> np.ndarray:
        """Return the writing policy's log-prob of each trained token, and NaN where it is unknown."""
        return np.full(self.num_trained, np.nan) if self.log_probs is None else self.only_trained(self.log_probs)

    def trained_policy_versions(self) -> np.ndarray:
        """Return the version of the policy that wrote each trained token, and -1 if that policy is not ours."""
        versions = np.full(len(self.ids), -1, np.int32)
        for start, version in self.policy_spans:
            versions[start:] = version
        return self.only_trained(versions)

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: Any) -> Any:
        return self.ids[index].tolist() if isinstance(self.ids, np.ndarray) else self.ids[index]

    def __iter__(self) -> Iterator[int]:
        return iter(self.tokens)

    def __eq__(self, other: object) -> bool:
        """Compare what a model is given: tokens, loss mask and branches. A plain list has every token trained."""
        if not isinstance(other, Response | list):
            return NotImplemented
        response = Response.of(other)
        positions = np.arange(len(self))
        if self.tokens != response.tokens or self.branches != response.branches:
            return False
        return np.array_equal(self.only_trained(positions), response.only_trained(positions))
