"""The gated delta net, the linear attention of Qwen3-Next and Qwen3.5.

In place of keys and values for every token, a head keeps one matrix from keys to values, which each token first decays
and then corrects towards its own value (`layers/delta_rule.py`). A short causal convolution comes before that. So time
and memory are linear in the length, and a response starts from the state that its prompt left.

TP and CP split the key heads, each with the value heads that share it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megarlhf.errors import UserError
from megarlhf.models.kernels import Unmet, unmet_by_delta_net_heads, uses_flash_linear_attention
from megarlhf.models.kinds.cache_spec import StateSpec, StateTensor
from megarlhf.models.kinds.kind import ActivationBytes, LayerKind, PassSizes
from megarlhf.models.kinds.norm import RMSNorm
from megarlhf.models.layers.causal_conv import causal_conv, causal_conv_step
from megarlhf.models.layers.delta_rule import CHUNK_SIZE, DeltaInputs, delta_rule, delta_rule_step
from megarlhf.models.layers.flash_linear_attention import flash_delta_rule, flash_delta_rule_step
from megarlhf.models.layers.layer_inputs import LayerInputs
from megarlhf.models.layers.module_builder import ModuleBuilder
from megarlhf.models.layers.recurrence import Recurrence, Runs, Tensors, at_least_fp32
from megarlhf.parallel.layout import ceil_div
from megarlhf.weights.param_spec import ParamSpec
from megarlhf.weights.spec_builder import SpecBuilder


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet(LayerKind):
    """Linear attention by the gated delta rule, with a gated norm on each value head's output."""

    name: str = "linear_attn"
    num_key_heads: int
    num_value_heads: int
    key_dim: int  # of one head
    value_dim: int
    conv_size: int  # the tokens that the convolution sees
    norm_eps: float
    # Qwen3-Next stores its input projections as two, each in order of key head. Qwen3.5 stores four.
    has_fused_projections: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_value_heads % self.num_key_heads:
            raise UserError("linear_num_value_heads must be a multiple of linear_num_key_heads. Check config.json.")

    @property
    def group_size(self) -> int:
        """The number of value heads that share a key head."""
        return self.num_value_heads // self.num_key_heads

    @property
    def qkv_sizes(self) -> tuple[int, int, int]:
        """The widths of one key head's query, key and values, which are the channels of its convolution."""
        return self.key_dim, self.key_dim, self.group_size * self.value_dim

    @property
    def projection_sizes(self) -> tuple[int, int, int]:
        """The input projection's output for one key head: those channels, the output gates, and two numbers a head."""
        return sum(self.qkv_sizes), self.group_size * self.value_dim, 2 * self.group_size

    @property
    def state_tensors(self) -> tuple[StateTensor, ...]:
        """One key head's state: the convolution's last inputs, and the matrix of each of its value heads."""
        conv_inputs = StateTensor((self.conv_size - 1, sum(self.qkv_sizes)))
        return conv_inputs, StateTensor((self.group_size, self.key_dim, self.value_dim), in_fp32=True)

    @property
    def norm(self) -> RMSNorm:
        """The norm of a value head's output."""
        return RMSNorm(eps=self.norm_eps)

    def param_specs(self, specs: SpecBuilder) -> Iterator[ParamSpec]:
        units = self.num_key_heads
        num_heads = self.num_value_heads
        qkv = tuple(units * size for size in self.qkv_sizes)
        value_size = num_heads * self.value_dim
        # Either way, a key head's rows come out as q, k, v, z, b, a.
        projections: dict[str, int | tuple[int, ...]]
        if self.has_fused_projections:
            projections = {"in_proj_qkvz": sum(qkv) + value_size, "in_proj_ba": 2 * num_heads}
        else:
            projections = {"in_proj_qkv": qkv, "in_proj_z": value_size, "in_proj_b": num_heads, "in_proj_a": num_heads}
        yield from specs.column_parallel("in_proj", projections, units, interleaved=True)
        yield specs.split("conv_weight", "conv1d.weight", (sum(qkv), 1, self.conv_size), units, sections=qkv)
        # A random model's state then decays over about a hundred tokens. With `A_log` near 0, it would be gone in two.
        yield replace(specs.split("A_log", "A_log", (num_heads,), units), initial_value=-4.0)
        yield specs.split("dt_bias", "dt_bias", (num_heads,), units)
        yield from self.norm.param_specs(specs.within("norm", "norm"), self.value_dim)
        yield from specs.row_parallel("out_proj", "out_proj", value_size, units)

    def build(self, modules: ModuleBuilder) -> nn.Module:
        return DeltaNetModule(self, modules)

    def cache_spec(self, tp: int) -> StateSpec:
        return StateSpec(ceil_div(self.num_key_heads, tp), self.state_tensors)

    def activation_bytes(self, sizes: PassSizes) -> ActivationBytes:
        num_key_heads = ceil_div(self.num_key_heads, sizes.layout.tp)
        num_heads = num_key_heads * self.group_size
        # The projection's output is all that the recurrence saves. Then come the norm, its gate and the gated output.
        width = num_key_heads * sum(self.projection_sizes) + (sizes.norm_copies + 2) * num_heads * self.value_dim
        # Backward runs the recurrence again, in fp32, and keeps its products and each chunk's state.
        rule_width = 8 * (self.key_dim + self.value_dim) + 6 * CHUNK_SIZE + self.key_dim * self.value_dim / CHUNK_SIZE
        return ActivationBytes(
            saved=(width + 5 * sizes.lora_rank) * sizes.column,
            temporary=num_heads * rule_width * sizes.num_tokens * torch.float32.itemsize,
        )

    def mixing_macs(self, length: int) -> int:
        return 3 * self.num_value_heads * self.key_dim * self.value_dim * length  # read by key, write, read by query

    def unmet_need(self, fast_path: str, dtype: torch.dtype, hidden_size: int) -> Unmet | None:
        if fast_path == "flash_linear_attention":
            return unmet_by_delta_net_heads(self.key_dim, self.value_dim)
        return super().unmet_need(fast_path, dtype, hidden_size)

    @property
    def fast_paths(self) -> frozenset[str]:
        return frozenset({"flash_linear_attention"})


class DeltaNetModule(nn.Module):
    """One TP rank's heads of a `GatedDeltaNet`."""

    def __init__(self, kind: GatedDeltaNet, modules: ModuleBuilder) -> None:
        super().__init__()
        self._kind = kind
        self._layer_index = modules.layer_index
        self._recurrence = ConvolutionAndRule(kind)
        self._num_key_heads = ceil_div(kind.num_key_heads, modules.tp)
        num_heads = self._num_key_heads * kind.group_size

        self.in_proj = modules.column_linear(self._num_key_heads * sum(kind.projection_sizes))
        self.conv_weight = nn.Parameter(torch.empty(self._num_key_heads * sum(kind.qkv_sizes), 1, kind.conv_size))
        self.A_log = nn.Parameter(torch.empty(num_heads))
        self.dt_bias = nn.Parameter(torch.empty(num_heads))
        self.norm = kind.norm.build_for_heads(modules, kind.value_dim)
        self.out_proj = modules.row_linear(num_heads * kind.value_dim)

    def forward(self, hidden: Tensor, inputs: LayerInputs) -> Tensor:
        kind = self._kind
        projected, _ = self.in_proj(hidden)
        num_tokens = len(projected)
        qkv, output_gate, rates = projected.view(num_tokens, self._num_key_heads, -1).split(kind.projection_sizes, 2)
        weights = (
            self.conv_weight.view(self._num_key_heads, -1, kind.conv_size),
            self.A_log.view(self._num_key_heads, -1),
            self.dt_bias.view(self._num_key_heads, -1),
        )
        output = inputs.scan(self._layer_index, self._recurrence, (qkv, rates), weights)
        output = self.norm(output.reshape(num_tokens, -1, kind.value_dim)).view(output.shape) * F.silu(output_gate)
        return self.out_proj(output.reshape(num_tokens, 1, -1))[0]


class ConvolutionAndRule(Recurrence):
    """All of a delta net that looks at earlier tokens. A head here is a key head, with its value heads."""

    def __init__(self, kind: GatedDeltaNet) -> None:
        self._kind = kind
        self.state_tensors = kind.state_tensors

    def run(self, inputs: Tensors, weights: Tensors, state: Tensors, runs: Runs) -> tuple[Tensor, Tensors]:
        qkv, rates = inputs
        conv_weight, a_log, dt_bias = weights
        conv_state, matrices = state
        qkv, conv_state = causal_conv(qkv, conv_weight, conv_state, runs)
        rule = flash_delta_rule if self._uses_fast_path(qkv.dtype) else delta_rule
        output, matrices = rule(self._rule_inputs(qkv, rates, a_log, dt_bias), matrices, runs)
        return output.flatten(2), (conv_state, matrices)

    def step(self, inputs: Tensors, weights: Tensors, state: Tensors) -> tuple[Tensor, Tensors]:
        qkv, rates = inputs
        conv_weight, a_log, dt_bias = weights
        conv_state, matrices = state
        qkv, conv_state = causal_conv_step(qkv, conv_weight, conv_state)
        rule = flash_delta_rule_step if self._uses_fast_path(qkv.dtype) else delta_rule_step
        output, matrices = rule(self._rule_inputs(qkv, rates, a_log, dt_bias), matrices)
        return output.flatten(2), (conv_state, matrices)

    def _uses_fast_path(self, dtype: torch.dtype) -> bool:
        return uses_flash_linear_attention(dtype, self._kind.key_dim, self._kind.value_dim)

    def _rule_inputs(self, convolved: Tensor, rates: Tensor, a_log: Tensor, dt_bias: Tensor) -> DeltaInputs:
        query, key, value = F.silu(convolved).split(self._kind.qkv_sizes, 2)
        write_logits, decay_logits = at_least_fp32(rates).chunk(2, 2)
        return DeltaInputs(
            query=query,
            key=key,
            value=value.unflatten(2, (self._kind.group_size, -1)),
            log_decay=-at_least_fp32(a_log).exp() * F.softplus(decay_logits + dt_bias),
            beta=write_logits.sigmoid(),
        )
