"""A model family in a file of your own: Liquid AI's LFM2, most of whose layers are a kind that megarlhf lacks.

    megarlhf train +experiment=demo model.path=LiquidAI/LFM2-350M model.family=examples/lfm2.py

In place of attention, those layers have a gated convolution over the last few tokens. This file says what their tensors
are, how ranks split them, and what decoding keeps. Every layout and task, LoRA, export and `plan` follow from that.
docs/families.md explains each part. The tests run it on small random models, and it has not met the published weights.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from megarlhf import UserError
from megarlhf.families import (
    MLP,
    ActivationBytes,
    Architecture,
    Attention,
    Family,
    Layer,
    LayerInputs,
    LayerKind,
    ModuleBuilder,
    ParamSpec,
    PassSizes,
    Recurrence,
    RMSNorm,
    Runs,
    SpecBuilder,
    StateSpec,
    StateTensor,
)

Tensors = tuple[Tensor, ...]


@dataclass(frozen=True, kw_only=True)
class ShortConvolution(LayerKind):
    """`out_proj(C * convolution(B * x))`, where `in_proj` gives B, C and x. TP splits the channels."""

    name: str = "conv"
    num_channels: int
    kernel_size: int

    def channels_per_rank(self, tp: int) -> int:
        """Return a TP rank's channels. Where `tp` does not divide them, the last ranks have some of zeros."""
        return math.ceil(self.num_channels / tp)

    def param_specs(self, specs: SpecBuilder) -> Iterator[ParamSpec]:
        size = self.num_channels
        yield from specs.column_parallel("in_proj", {"in_proj": (size, size, size)}, units=size)
        yield specs.split("kernel", "conv.weight", (size, 1, self.kernel_size), units=size)
        yield from specs.row_parallel("out_proj", "out_proj", size, units=size)

    def build(self, modules: ModuleBuilder) -> nn.Module:
        return ShortConvolutionModule(self, modules)

    def cache_spec(self, tp: int) -> StateSpec:
        return StateSpec(self.channels_per_rank(tp), Convolve(self.kernel_size).state_tensors)

    def activation_bytes(self, sizes: PassSizes) -> ActivationBytes:
        one_tensor = self.channels_per_rank(sizes.layout.tp) * sizes.column
        return ActivationBytes(saved=6 * one_tensor, temporary=2 * self.kernel_size * one_tensor)


class ShortConvolutionModule(nn.Module):
    """One TP rank's channels of a `ShortConvolution`."""

    def __init__(self, kind: ShortConvolution, modules: ModuleBuilder) -> None:
        super().__init__()
        channels = kind.channels_per_rank(modules.tp)
        self.layer_index = modules.layer_index
        self.convolve = Convolve(kind.kernel_size)
        self.in_proj = modules.column_linear(3 * channels)
        self.kernel = nn.Parameter(torch.empty(channels, 1, kind.kernel_size))
        self.out_proj = modules.row_linear(channels)

    def forward(self, hidden: Tensor, inputs: LayerInputs) -> Tensor:
        projected, _ = self.in_proj(hidden)
        input_gate, output_gate, signal = projected.mT.chunk(3, 1)  # each is `[tokens, channels, 1]`
        convolved = inputs.scan(self.layer_index, self.convolve, (input_gate * signal,), (self.kernel[:, 0],))
        output, _ = self.out_proj((output_gate * convolved).mT)
        return output


class Convolve(Recurrence):
    """The part that looks at earlier tokens. Each channel is a head, whose state is its last inputs."""

    def __init__(self, kernel_size: int) -> None:
        self.state_tensors = (StateTensor((kernel_size - 1,)),)

    def run(self, inputs: Tensors, weights: Tensors, state: Tensors, runs: Runs) -> tuple[Tensor, Tensors]:
        (signal,), (kernel,), (histories,) = inputs, weights, state
        outputs = []
        new_histories = []
        for tokens, history in zip(signal.split(runs.lengths), histories, strict=True):
            extended = torch.cat([history, tokens[..., 0].T], 1)  # `[channels, history + tokens]`
            windows = extended.unfold(1, kernel.shape[1], 1)
            outputs.append((windows * kernel[:, None]).sum(2).T)
            new_histories.append(extended[:, len(tokens) :])
        return torch.cat(outputs)[..., None], (torch.stack(new_histories),)

    def step(self, inputs: Tensors, weights: Tensors, state: Tensors) -> tuple[Tensor, Tensors]:
        (signal,), (kernel,), (histories,) = inputs, weights, state
        window = torch.cat([histories, signal], 2)
        return (window * kernel).sum(2, keepdim=True), (window[..., 1:],)


def describe(config: Any) -> Architecture:
    """Return the architecture of an LFM2, from its Transformers config."""
    if config.conv_bias:
        raise UserError("conv_bias is not supported.")
    mixers = {
        "conv": ShortConvolution(num_channels=config.hidden_size, kernel_size=config.conv_L_cache),
        "full_attention": Attention.from_config(
            config,
            projection_names=("q_proj", "k_proj", "v_proj", "out_proj"),
            qk_norm=RMSNorm(eps=config.norm_eps),
            qk_norm_names=("q_layernorm", "k_layernorm"),
        ),
    }
    layers = [
        Layer(
            input_layernorm=RMSNorm(name="operator_norm", eps=config.norm_eps),
            self_attention=mixers[layer_type],
            pre_mlp_layernorm=RMSNorm(name="ffn_norm", eps=config.norm_eps),
            mlp=MLP(name="feed_forward", projection_names=("w1", "w3", "w2"), ffn_hidden_size=mlp_size(config)),
        )
        for layer_type in config.layer_types
    ]
    return Architecture.from_config(config, layers, final_norm=RMSNorm(name="embedding_norm", eps=config.norm_eps))


def mlp_size(config: Any) -> int:
    """Return the MLP's width. A config may give it as for an ungated MLP, with a factor and a multiple to round to."""
    if not config.block_auto_adjust_ff_dim:
        return config.intermediate_size
    size = 2 * config.intermediate_size // 3
    if config.block_ffn_dim_multiplier is None:
        return size
    return math.ceil(int(size * config.block_ffn_dim_multiplier) / config.block_multiple_of) * config.block_multiple_of


FAMILIES = [Family(model_type="lfm2", describe=describe)]
