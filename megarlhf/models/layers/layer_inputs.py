"""What a layer's modules get in one forward pass, besides the hidden states."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from torch import Tensor

from megarlhf.models.layers.attention import Attend
from megarlhf.models.layers.recurrence import Scan
from megarlhf.models.layers.rotary import RotaryEmbedding, rotate

# Given an MoE layer's index, its router's scores `[tokens, experts]` and the chosen expert ids `[tokens, top_k]`, it
# returns the scores and ids to use. It can so record a routing, replay one, or add a loss.
RoutingHook = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]


@dataclass(kw_only=True)
class LayerInputs:
    """The ways in which a module reaches other tokens. With them, one module trains, prefills and decodes.

    It travels as `packed_seq_params`, the one argument that Megatron hands down to every layer untouched.
    """

    positions: Tensor  # `[tokens]` or, for a vision-language model, `[tokens, 3]`
    attend: Attend
    scan: Scan
    # In generation, it gets a layer's index and then its keys and values, or MLA's latent, to put in the KV cache.
    write_kv: Callable[..., None] | None = None
    from_cache: bool = False  # `attend` reads keys and values from the KV cache, and not from its arguments
    route: RoutingHook | None = None
    # Given a layer's index and its output, it returns what the model goes on with, which may have image features added.
    after_layer: Callable[[int, Tensor], Tensor] | None = None
    # By a layer's index: what to call with the layer and its input, in place of its `transform`. It is internal.
    compiled_layers: Mapping[int, Callable[..., Tensor]] = field(default_factory=dict)
    _cos_sin: dict[RotaryEmbedding, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def rotate(self, states: Tensor, rotary: RotaryEmbedding) -> Tensor:
        """Apply RoPE to queries or keys, `[tokens, heads, head_dim]`. The angles are computed once for all layers."""
        if rotary not in self._cos_sin:
            self._cos_sin[rotary] = rotary.cos_sin(self.positions)
        return rotate(states, *self._cos_sin[rotary])
