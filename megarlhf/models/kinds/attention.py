"""Grouped-query attention, with what the families add to it: a window, sinks, a soft cap, norms and an output gate.

TP splits the KV heads, each with the query heads that share it. Which tokens attend to which, and by which kernel, is
the business of the pass's `attend` function (`layers/attention.py`).
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from megarlhf.errors import UserError
from megarlhf.models.kernels import Unmet, unmet_by_head_size
from megarlhf.models.kinds.cache_spec import KVSpec
from megarlhf.models.kinds.kind import ActivationBytes, LayerKind, PassSizes
from megarlhf.models.kinds.norm import NormAcrossHeads, RMSNorm
from megarlhf.models.layers.attention_options import AttentionOptions
from megarlhf.models.layers.layer_inputs import LayerInputs
from megarlhf.models.layers.module_builder import ModuleBuilder
from megarlhf.models.layers.rotary import Rope
from megarlhf.parallel.layout import ceil_div
from megarlhf.weights.param_spec import ParamSpec
from megarlhf.weights.spec_builder import SpecBuilder


@dataclass(frozen=True, kw_only=True)
class Attention(LayerKind):
    """Causal attention from `q_proj`, `k_proj` and `v_proj`, through `o_proj`."""

    name: str = "self_attn"
    projection_names: tuple[str, str, str, str] = ("q_proj", "k_proj", "v_proj", "o_proj")
    qk_norm_names: tuple[str, str] = ("q_norm", "k_norm")
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: Rope | None
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: RMSNorm | None = None  # of each head's query and key, before RoPE
    qk_norm_across_heads: bool = False  # that norm takes all of a token's heads together, as in OLMo
    softmax_scale: float | None = None  # multiplies the scores, in place of `head_dim ** -0.5`
    window: int | None = None  # a token attends to so many tokens at most, itself among them
    softcap: float | None = None  # the scores become `cap * tanh(scores / cap)`
    sinks: bool = False  # each head has a learned score that takes part in the softmax, and has no value
    output_gate: bool = False  # `q_proj` also gives each head a gate, whose sigmoid multiplies the head's output

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_heads % self.num_kv_heads:
            raise UserError(
                f"its {self.num_heads} attention heads are no multiple of its {self.num_kv_heads} KV heads. "
                "Check config.json."
            )

    @classmethod
    def from_config(cls, config: Any, **features: Any) -> "Attention":
        """Read the heads and RoPE under their usual names. `features` are further fields, and may replace `rope`."""
        if "rope" not in features:
            features["rope"] = Rope.from_config(config, head_dim_of(config))
        return cls(
            num_heads=config.num_attention_heads,
            num_kv_heads=config.num_key_value_heads,
            head_dim=head_dim_of(config),
            **features,
        )

    @property
    def group_size(self) -> int:
        """The number of query heads that share a KV head."""
        return self.num_heads // self.num_kv_heads

    def param_specs(self, specs: SpecBuilder) -> Iterator[ParamSpec]:
        units = self.num_kv_heads
        query_size = self.num_heads * self.head_dim
        kv_size = self.num_kv_heads * self.head_dim
        q_proj, k_proj, v_proj, o_proj = self.projection_names
        q_norm, k_norm = self.qk_norm_names
        qkv = {q_proj: 2 * query_size if self.output_gate else query_size, k_proj: kv_size, v_proj: kv_size}
        yield from specs.column_parallel("linear_qkv", qkv, units, bias=self.qkv_bias, interleaved=True)
        if self.qk_norm and self.qk_norm_across_heads:
            yield specs.split("q_layernorm.weight", f"{q_norm}.weight", (query_size,), units)
            yield specs.split("k_layernorm.weight", f"{k_norm}.weight", (kv_size,), units)
        elif self.qk_norm:
            yield from self.qk_norm.param_specs(specs.within("q_layernorm", q_norm), self.head_dim)
            yield from self.qk_norm.param_specs(specs.within("k_layernorm", k_norm), self.head_dim)
        if self.sinks:
            yield specs.split("sinks", "sinks", (self.num_heads,), units)
        yield from specs.row_parallel("linear_proj", o_proj, query_size, units, bias=self.output_bias)

    def build(self, modules: ModuleBuilder) -> nn.Module:
        return AttentionModule(self, modules)

    def cache_spec(self, tp: int) -> KVSpec:
        return KVSpec(ceil_div(self.num_kv_heads, tp), self.head_dim, self.window)

    def activation_bytes(self, sizes: PassSizes) -> ActivationBytes:
        kv_width = ceil_div(self.num_kv_heads, sizes.layout.tp) * self.head_dim
        query_width = self.group_size * kv_width
        width = 2 * (query_width + kv_width)  # queries and the output; keys and values
        if self.qk_norm:
            width += (sizes.norm_copies - 1) * (query_width + kv_width)
        if self.output_gate:  # its sigmoid, and the gated output
            width += 2 * query_width
        return ActivationBytes((width + 4 * sizes.lora_rank) * sizes.column)

    def mixing_macs(self, length: int) -> int:
        per_pair = 2 * self.num_heads * self.head_dim  # the query with the key, and the probability with the value
        return per_pair * attended_pairs(length, self.window)

    def unmet_need(self, fast_path: str, dtype: torch.dtype, hidden_size: int) -> Unmet | None:
        if fast_path != "flash_attention":
            return None
        if self.softcap:
            return Unmet("a model without a soft cap on its attention scores, which PyTorch's kernel lacks")
        return unmet_by_head_size(self.head_dim)


def head_dim_of(config: Any) -> int:
    """Return the size of an attention head, which a Transformers config may leave to follow from the hidden size."""
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def attended_pairs(length: int, window: int | None = None) -> int:
    """Return the number of pairs of a query and a key in causal attention over `length` tokens."""
    growing = min(length, window or length)  # the first tokens, each of which sees one more than the last
    return growing * (growing + 1) // 2 + (length - growing) * growing


class AttentionModule(nn.Module):
    """One TP rank's heads of an `Attention`."""

    def __init__(self, kind: Attention, modules: ModuleBuilder) -> None:
        super().__init__()
        self._kind = kind
        self._layer_index = modules.layer_index
        self._rotary = modules.rotary(kind.rope) if kind.rope else None
        num_kv_heads = ceil_div(kind.num_kv_heads, modules.tp)
        num_heads = num_kv_heads * kind.group_size
        # The output of `linear_qkv` for one KV head: its queries, each followed by any gate, its key and its value.
        self._sizes = [kind.group_size * kind.head_dim * (2 if kind.output_gate else 1), kind.head_dim, kind.head_dim]

        self.linear_qkv = modules.column_linear(num_kv_heads * sum(self._sizes), bias=kind.qkv_bias)
        self.q_layernorm = self._build_norm(modules, kind.num_heads, num_heads)
        self.k_layernorm = self._build_norm(modules, kind.num_kv_heads, num_kv_heads)
        self.sinks = nn.Parameter(torch.empty(num_heads)) if kind.sinks else None
        self.linear_proj = modules.row_linear(num_heads * kind.head_dim, bias=kind.output_bias)

    def _build_norm(self, modules: ModuleBuilder, num_heads: int, num_local_heads: int) -> nn.Module | None:
        kind = self._kind
        if not kind.qk_norm:
            return None
        if kind.qk_norm_across_heads:
            size = num_heads * kind.head_dim
            return NormAcrossHeads(kind.qk_norm.eps, size, num_local_heads * kind.head_dim, modules)
        return kind.qk_norm.build_for_heads(modules, kind.head_dim)

    def forward(self, hidden: Tensor, inputs: LayerInputs) -> Tensor:
        kind = self._kind
        qkv, _ = self.linear_qkv(hidden)
        query, key, value = qkv.view(len(qkv), -1, sum(self._sizes)).split(self._sizes, 2)
        if kind.output_gate:
            query, gate = query.unflatten(2, (-1, 2, kind.head_dim)).unbind(3)
        query = query.reshape(len(qkv), -1, kind.head_dim)

        if self.q_layernorm and self.k_layernorm:
            query = self.q_layernorm(query)
            key = self.k_layernorm(key)
        if self._rotary:
            query = inputs.rotate(query, self._rotary)
            key = inputs.rotate(key, self._rotary)
        if kind.softmax_scale:  # the kernels divide the scores by the root of `head_dim`
            query = query * (kind.softmax_scale * kind.head_dim**0.5)

        if inputs.write_kv:
            inputs.write_kv(self._layer_index, key, value)
        options = AttentionOptions(kind.window, kind.softcap, self.sinks)
        output = inputs.attend(self._layer_index, query, key, value, options)
        if kind.output_gate:
            output = output * gate.sigmoid().flatten(1, 2)
        return self.linear_proj(output.reshape(len(qkv), 1, -1))[0]
