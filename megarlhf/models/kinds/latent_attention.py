"""Multi-head latent attention (MLA), as DeepSeek-V3 has it.

A token's keys and values, for all heads, are projected up from one short vector, its latent. RoPE applies only to a
further part of the key, which all heads share. The KV cache holds just those two. A query has a `nope` part and a
`rope` part to match. There are two ways to compute the same result:

    over a micro-batch    project the latents up to keys and values, and attend as usual
    over the KV cache     absorb the up-projections into the query and the output, and attend to the latents themselves

TP splits the heads. The projections down to the latents are replicated.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megarlhf.models.kernels import Unmet, unmet_by_head_size
from megarlhf.models.kinds.attention import attended_pairs
from megarlhf.models.kinds.cache_spec import KVSpec
from megarlhf.models.kinds.kind import ActivationBytes, LayerKind, PassSizes
from megarlhf.models.kinds.norm import RMSNorm
from megarlhf.models.layers.attention_options import PLAIN_ATTENTION
from megarlhf.models.layers.layer_inputs import LayerInputs
from megarlhf.models.layers.module_builder import ModuleBuilder
from megarlhf.models.layers.rotary import Rope
from megarlhf.parallel import tensor_parallel
from megarlhf.parallel.layout import ceil_div
from megarlhf.weights.param_spec import ParamSpec
from megarlhf.weights.spec_builder import SpecBuilder

_NORM = RMSNorm(eps=1e-6)  # of the latents, in DeepSeek's code and Transformers', whatever the config says


@dataclass(frozen=True, kw_only=True)
class LatentAttention(LayerKind):
    """Causal attention in which all heads' keys and values come from one short vector per token."""

    name: str = "self_attn"
    num_heads: int
    kv_lora_rank: int  # the size of that vector, the latent
    q_lora_rank: int | None  # the size of the queries' own latent, if they have one
    qk_nope_head_dim: int  # the part of a head's query and key that RoPE leaves alone
    qk_rope_head_dim: int  # the part that RoPE rotates
    v_head_dim: int
    rope: Rope
    rope_interleave: bool  # RoPE pairs neighbouring elements; else the two halves of the rotated part
    softmax_scale: float  # multiplies the attention scores

    @property
    def qk_head_dim(self) -> int:
        """The size of a head's whole query and key."""
        return self.qk_nope_head_dim + self.qk_rope_head_dim

    @property
    def padded_head_dim(self) -> int:
        """The size that queries, keys and values are all padded to, since the kernels take one size for the three."""
        return max(self.qk_head_dim, self.v_head_dim)

    def param_specs(self, specs: SpecBuilder) -> Iterator[ParamSpec]:
        units = self.num_heads
        if self.q_lora_rank:
            yield specs.replicated_linear("query_down", "q_a_proj", self.q_lora_rank)
            yield from _NORM.param_specs(specs.within("query_norm", "q_a_layernorm"), self.q_lora_rank)
        queries = {"q_b_proj" if self.q_lora_rank else "q_proj": units * self.qk_head_dim}
        yield from specs.column_parallel("query_up", queries, units, input_size=self.q_lora_rank)

        yield specs.replicated_linear("latent_down", "kv_a_proj_with_mqa", self.kv_lora_rank + self.qk_rope_head_dim)
        yield from _NORM.param_specs(specs.within("latent_norm", "kv_a_layernorm"), self.kv_lora_rank)
        keys_and_values = {"kv_b_proj": units * (self.qk_nope_head_dim + self.v_head_dim)}
        yield from specs.column_parallel("latent_up", keys_and_values, units, input_size=self.kv_lora_rank)
        yield from specs.row_parallel("linear_proj", "o_proj", units * self.v_head_dim, units)

    def build(self, modules: ModuleBuilder) -> nn.Module:
        return LatentAttentionModule(self, modules)

    def cache_spec(self, tp: int) -> KVSpec:
        return KVSpec(1, self.kv_lora_rank + self.qk_rope_head_dim, key_only_dim=self.qk_rope_head_dim)

    def activation_bytes(self, sizes: PassSizes) -> ActivationBytes:
        tp = sizes.layout.tp
        head_width = 4 * self.padded_head_dim + self.v_head_dim  # query, key, value, and the output twice
        latent_width = sizes.norm_copies * (self.kv_lora_rank + (self.q_lora_rank or 0)) / tp
        width = ceil_div(self.num_heads, tp) * head_width + latent_width + 4 * sizes.lora_rank
        return ActivationBytes(width * sizes.column)

    def mixing_macs(self, length: int) -> int:
        return self.num_heads * (self.qk_head_dim + self.v_head_dim) * attended_pairs(length)

    def unmet_need(self, fast_path: str, dtype: torch.dtype, hidden_size: int) -> Unmet | None:
        if fast_path == "flash_attention":
            return unmet_by_head_size(self.padded_head_dim)
        return super().unmet_need(fast_path, dtype, hidden_size)


class LatentAttentionModule(nn.Module):
    """One TP rank's heads of a `LatentAttention`."""

    def __init__(self, mla: LatentAttention, modules: ModuleBuilder) -> None:
        super().__init__()
        self._mla = mla
        self._layer_index = modules.layer_index
        self._rotary = modules.rotary(mla.rope)
        self._tp_group = modules.mesh.tp_group
        self._sequence_parallel = modules.sequence_parallel

        num_heads = ceil_div(mla.num_heads, modules.tp)
        if mla.q_lora_rank:
            self.query_down = nn.Linear(modules.hidden_size, mla.q_lora_rank, bias=False)
            self.query_norm = _NORM.build(modules, mla.q_lora_rank)
        self.query_up = modules.column_linear(num_heads * mla.qk_head_dim, input_size=mla.q_lora_rank)
        self.latent_down = nn.Linear(modules.hidden_size, mla.kv_lora_rank + mla.qk_rope_head_dim, bias=False)
        self.latent_norm = _NORM.build(modules, mla.kv_lora_rank)
        kv_size = num_heads * (mla.qk_nope_head_dim + mla.v_head_dim)
        self.latent_up = modules.column_linear(kv_size, input_size=mla.kv_lora_rank)
        self.linear_proj = modules.row_linear(num_heads * mla.v_head_dim)

    def forward(self, hidden: Tensor, inputs: LayerInputs) -> Tensor:
        mla = self._mla
        query, _ = self.query_up(self.query_norm(self.query_down(hidden)) if mla.q_lora_rank else hidden)
        query = query[:, 0].unflatten(1, (-1, mla.qk_head_dim))
        query_nope, query_rope = query.split([mla.qk_nope_head_dim, mla.qk_rope_head_dim], -1)

        latent, key_rope = self.latent_down(hidden).split([mla.kv_lora_rank, mla.qk_rope_head_dim], -1)
        latent = self.latent_norm(latent)
        # This part passes through no column-parallel layer, which would gather its tokens and sum its gradient.
        if self._sequence_parallel:
            key_rope = tensor_parallel.gather_from_sequence_parallel_region(key_rope, group=self._tp_group)
        else:
            key_rope = tensor_parallel.copy_to_tensor_model_parallel_region(key_rope, group=self._tp_group)

        query_rope = self._rotate(query_rope, inputs)
        key_rope = self._rotate(key_rope, inputs)
        if inputs.write_kv:
            inputs.write_kv(self._layer_index, torch.cat([latent, key_rope], -1))
        if inputs.from_cache:
            output = self._attend_absorbed(query_nope, query_rope, inputs)
        else:
            output = self._attend_expanded(torch.cat([query_nope, query_rope], -1), latent, key_rope, inputs)
        return self.linear_proj(output.flatten(1)[:, None])[0]

    def _rotate(self, states: Tensor, inputs: LayerInputs) -> Tensor:
        """Apply RoPE. Interleaved pairs are first sorted into two halves, which changes no attention score."""
        if self._mla.rope_interleave:
            states = states.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2)
        return inputs.rotate(states, self._rotary)

    def _attend_expanded(self, query: Tensor, latent: Tensor, key_rope: Tensor, inputs: LayerInputs) -> Tensor:
        """Project the latents up to each head's keys and values, and attend to those."""
        mla = self._mla
        num_heads = query.shape[1]
        key_and_value = self.latent_up(latent)[0][:, 0].unflatten(1, (num_heads, -1))
        key_nope, value = key_and_value.split([mla.qk_nope_head_dim, mla.v_head_dim], -1)
        key = torch.cat([key_nope, key_rope.expand(-1, num_heads, -1)], -1)
        query = query * (mla.softmax_scale * mla.padded_head_dim**0.5)  # the kernels divide by that root
        output = inputs.attend(self._layer_index, self._pad(query), self._pad(key), self._pad(value), PLAIN_ATTENTION)
        return output[..., : mla.v_head_dim]

    def _pad(self, states: Tensor) -> Tensor:
        padding = self._mla.padded_head_dim - states.shape[2]
        return F.pad(states, (0, padding)) if padding else states

    def _attend_absorbed(self, query_nope: Tensor, query_rope: Tensor, inputs: LayerInputs) -> Tensor:
        """Attend to the cached latents: the keys' up-projection goes into the query, and the values' comes last."""
        mla = self._mla
        num_heads = query_nope.shape[1]
        up_weights = self.latent_up.weight.unflatten(0, (num_heads, -1))
        key_up, value_up = up_weights.split([mla.qk_nope_head_dim, mla.v_head_dim], 1)
        query = torch.cat([(query_nope.transpose(0, 1) @ key_up).transpose(0, 1), query_rope], -1)
        query = query * (mla.softmax_scale * query.shape[2] ** 0.5)  # the kernel divides by that root
        output = inputs.attend(self._layer_index, query, query, query, PLAIN_ATTENTION)  # the keys are in the cache
        output_latent = output[..., : mla.kv_lora_rank]
        return (output_latent.transpose(0, 1) @ value_up.mT).transpose(0, 1)
