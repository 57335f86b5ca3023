"""Gated activations, which make one output from a neuron's `gate_proj` and its `up_proj`."""

from collections.abc import Callable
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from megarlhf.errors import UserError
from megarlhf.models.kernels import fused

# From `gate` and `up` to the output. It must give zero where both are zero, as they are in a shard's padding.
GatedActivation = Callable[[Tensor, Tensor], Tensor]


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """The gated activation of Llama and most others."""
    return F.silu(gate) * up


def geglu(gate: Tensor, up: Tensor) -> Tensor:
    """Gemma's gated activation, with the tanh approximation of GELU."""
    return F.gelu(gate, approximate="tanh") * up


class ClampedSwiGLU(NamedTuple):
    """gpt-oss's gated activation: both inputs are clamped, the sigmoid is steeper by `alpha`, and `up` gains one."""

    alpha: float
    limit: float

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        gate = gate.clamp(max=self.limit)
        return gate * (self.alpha * gate).sigmoid() * (up.clamp(-self.limit, self.limit) + 1)


_BY_NAME: dict[str, GatedActivation] = {"silu": swiglu, "gelu_pytorch_tanh": geglu}


def activation_named(name: str, key: str = "hidden_act") -> GatedActivation:
    """Return the gated activation for the value of a config's `key`, or refuse that."""
    if name not in _BY_NAME:
        raise UserError(f"{key} {name!r} is not supported. Supported: {', '.join(_BY_NAME)}.")
    return _BY_NAME[name]


@fused
def activate(activation: GatedActivation, gate_up: Tensor, token_weights: Tensor | None = None) -> Tensor:
    """Apply an activation to the two halves of `gate_up`, and multiply each token's output by any weight of its own."""
    output = activation(*gate_up.chunk(2, -1))
    if token_weights is None:
        return output
    return (output * token_weights[:, None]).to(gate_up.dtype)
