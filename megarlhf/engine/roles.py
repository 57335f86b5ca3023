"""The actor, the critic and the reward model, which differ only in their heads, with the Python API's methods."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from megarlhf.data.chat import encode_chat, without_pads
from megarlhf.data.group import Group, responses_of
from megarlhf.data.image_tokens import plain_ids, take_images
from megarlhf.data.messages import as_messages, read_prompt
from megarlhf.data.response import Response
from megarlhf.engine.base_role import Head, Role
from megarlhf.errors import UserError

AnyRole = TypeVar("AnyRole", bound=Role)
# From one response's outputs, and its number in the batch: its term of the loss.
ResponseLoss = Callable[[Tensor, int], Tensor]


class _PublicRole(Role):
    """A role that users' programs call. It checks what they pass, and gives results response by response."""

    def encode(self, prompt: Any, images: Sequence[Any] = ()) -> list[int]:
        """Return a prompt's token ids, through the chat template. The prompt is text or messages, as in a data file."""
        codec = self.pretrained.codec
        content = read_prompt(prompt, "prompt")
        if not (codec.tokenizer and codec.tokenizer.chat_template) or (images and not codec.images):
            raise UserError("This model has no chat template, or reads no images. Use its tokenizer.")
        pictures = take_images(content, list(images), Path(), math.inf, "prompt")[1] if codec.images else []
        ids = encode_chat(codec.tokenizer, as_messages(content), add_generation_prompt=True)
        return codec.images.expand(ids, pictures) if codec.images else ids

    def checked(self, groups: Sequence[Group]) -> list[Group]:
        """Return a user's groups with their ids as Python integers, or raise a `UserError` that names the bad one."""
        vocab_size = self.pretrained.vocab_size
        checked = []
        for number, group in enumerate(groups):
            if any(isinstance(ids, str) for ids in (group.prompt, *group.responses)):
                raise UserError(f"Group {number} holds text. Give token ids, from the model's tokenizer.")
            prompt = _as_integers(group.prompt)
            responses = [replace(response, ids=_as_integers(response)) for response in responses_of([group])]
            if not prompt:
                raise UserError(f"Group {number} has an empty prompt. Give it a token, such as BOS.")
            for ids in (prompt, *responses):
                for token in plain_ids(ids):
                    if not 0 <= token < vocab_size:
                        raise UserError(
                            f"Group {number} holds token id {token}. This model's ids are 0 to {vocab_size - 1}."
                        )
            checked.append(Group(prompt, responses))
        return checked

    def _outputs_per_response(self, groups: Sequence[Group]) -> list[int]:
        return [self.packer.count_outputs(response) for response in responses_of(groups)]

    def _forward_by_response(self, groups: Sequence[Group], head: Head) -> list[Tensor]:
        """Run a forward pass on a user's groups, and return a tensor of outputs for each response."""
        groups = self.checked(groups)
        return list(self.forward(groups, head).split(self._outputs_per_response(groups)))

    def _update(self, groups: Sequence[Group], head: Head, loss: ResponseLoss, lr: float) -> dict[str, float]:
        """Take one optimizer step on the sum of a user's loss over the responses. A skipped step returns NaN."""
        if not self.optimizer:
            raise UserError("This model is frozen. Build it with trainable=True.")
        if not 0 <= lr < math.inf:
            raise UserError(f"lr must be at least 0, not {lr}.")
        groups = self.checked(groups)
        outputs_per_response = self._outputs_per_response(groups)
        if not any(outputs_per_response):
            raise UserError("The groups hold no response to learn from.")
        response_of_output = torch.repeat_interleave(torch.tensor(outputs_per_response))

        def micro_batch_loss(outputs: Tensor, index: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
            # A micro-batch holds whole responses, one after the other.
            numbers, counts = response_of_output[index.cpu()].unique_consecutive(return_counts=True)
            total = outputs.sum() * 0  # backward must run on a micro-batch with no response too
            for response_outputs, number in zip(outputs[:, 0].split(counts.tolist()), numbers.tolist(), strict=True):
                term = loss(response_outputs, number)
                if not isinstance(term, Tensor) or term.numel() != 1:
                    raise UserError(f"The loss returned {repr(term)[:80]}. It must return a tensor with one number.")
                total = total + term.reshape(())
            return total, {"loss": total}

        return self.optimizer_step(groups, head, micro_batch_loss, lr) or {"loss": math.nan, "grad_norm": math.nan}


class Actor(_PublicRole):
    """A language model: the policy, or its frozen reference."""

    purpose = "policy"

    def head(self, temperature: float, entropy: bool = False) -> Head:
        """Return the LM head. Its two columns are each target's log-prob and, if asked for, the entropy there."""
        if not temperature > 0:
            raise UserError(f"temperature must be above 0, not {temperature}.")
        return lambda hidden, targets: self.model.vocabulary.log_probs(
            hidden, self.model.head_weight, targets, temperature, entropy
        )

    def log_probs(self, groups: Sequence[Group], *, temperature: float = 1.0) -> list[Tensor]:
        """Return, for each response in order, the log-prob of each of its tokens."""
        return self._forward_by_response(groups, self.head(temperature))

    def update(
        self, groups: Sequence[Group], loss: ResponseLoss, *, lr: float, temperature: float = 1.0
    ) -> dict[str, float]:
        """Take one optimizer step on the sum over responses of `loss(log_probs, number)`."""
        return self._update(groups, self.head(temperature), loss, lr)


class _ScalarHeadRole(_PublicRole):
    """A role whose head gives one number for a hidden state."""

    def head(self) -> Head:
        """Return the scalar head."""
        return lambda hidden, targets: self.model.scalar_head_output(hidden)

    def update(self, groups: Sequence[Group], loss: ResponseLoss, *, lr: float) -> dict[str, float]:
        """Take one optimizer step on the sum over responses of `loss(outputs, number)`."""
        return self._update(groups, self.head(), loss, lr)


class Critic(_ScalarHeadRole):
    """A value model."""

    purpose = "value"

    def values(self, groups: Sequence[Group]) -> list[Tensor]:
        """Return, for each response in order, the value of the state before each of its tokens."""
        return self._forward_by_response(groups, self.head())


class RewardModel(_ScalarHeadRole):
    """A model that gives a whole response one score."""

    purpose = "reward"

    def checked(self, groups: Sequence[Group]) -> list[Group]:
        """Return a user's groups, checked, and without the trailing pads that Transformers skips in an export.

        A score is read at the last token whatever the loss mask, so only the tokens are kept.
        """
        pad = self.pretrained.skipped_pad_id

        def trimmed(prompt: Sequence[int], response: Sequence[int]) -> Response:
            return Response(without_pads([prompt[-1], *response], pad)[1:])

        return [
            Group(group.prompt, [trimmed(group.prompt, response) for response in group.responses])
            for group in super().checked(groups)
        ]

    def scores(self, groups: Sequence[Group]) -> Tensor:
        """Return one score for each response, in order, read at its last token."""
        return torch.cat([torch.zeros(0), *self._forward_by_response(groups, self.head())])


def _as_integers(ids: Sequence[int]) -> list[int]:
    """Return the ids of a list, array or tensor as Python integers. An image token is of a subclass, and stays."""
    return [token if isinstance(token, int) else int(token) for token in ids]
