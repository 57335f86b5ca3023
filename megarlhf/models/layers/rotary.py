"""Rotary position embeddings (RoPE). Megatron's own ignore explicit positions, which packing and decoding both need."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from megarlhf.errors import UserError
from megarlhf.models.kernels import fused

# Not `dynamic` or `longrope`: their angles depend on the longest sequence in a batch, and so on the layout.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True, kw_only=True)
class Rope:
    """One layer's RoPE. It rotates the first elements of a head, two for each frequency, and leaves the rest alone."""

    frequencies: tuple[float, ...]
    attention_scaling: float = 1.0  # multiplies the rotated elements
    axes: tuple[int, ...] = ()  # for M-RoPE, which of a position's three axes each frequency follows

    @classmethod
    def from_config(cls, config: Any, head_dim: int, layer_type: str | None = None, partial: bool = False) -> "Rope":
        """Read a Transformers config's `rope_parameters`, or those of one `layer_type` if it has them by type.

        `partial` says that the family's model in Transformers takes heed of `partial_rotary_factor`.
        """
        rope = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
        check_rope_type(rope["rope_type"])
        rotated_share = rope.get("partial_rotary_factor", 1)
        if rotated_share != 1 and not partial:
            raise UserError("partial_rotary_factor is not supported in this family.")
        if rope["rope_type"] == "default":
            rope_dim = int(head_dim * rotated_share)
            frequencies = 1 / rope["rope_theta"] ** (torch.arange(0, rope_dim, 2) / rope_dim)
            attention_scaling = 1.0
        else:
            frequencies, attention_scaling = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, layer_type=layer_type)
        if not 0 < 2 * len(frequencies) <= head_dim:
            raise UserError(f"RoPE cannot rotate {2 * len(frequencies)} of a head's {head_dim}. Check config.json.")
        return cls(frequencies=tuple(frequencies.tolist()), attention_scaling=attention_scaling)

    def in_sections(self, sections: list[int]) -> "Rope":
        """Return Qwen2.5-VL's M-RoPE, in which time, rows and columns each take one stretch of the frequencies."""
        if sum(sections) != len(self.frequencies):
            head_dim = 2 * len(self.frequencies)
            raise UserError(f"mrope_section must sum to half of a head's {head_dim}. Check config.json.")
        return replace(self, axes=tuple(axis for axis, size in enumerate(sections) for _ in range(size)))

    def interleaved(self, sections: list[int]) -> "Rope":
        """Return Qwen3-VL's M-RoPE, in which the axes take turns. Time gets the turns of one that has had its share."""
        if len(sections) != 3:
            raise UserError("mrope_section must have three sizes. Check config.json.")
        turns = (divmod(index, 3) for index in range(len(self.frequencies)))
        return replace(self, axes=tuple(axis if turn < sections[axis] else 0 for turn, axis in turns))


def check_rope_type(rope_type: object) -> None:
    """Refuse a RoPE scaling that is not supported."""
    if rope_type not in ROPE_TYPES:
        raise UserError(f"rope type {rope_type!r} is not supported. Supported: {', '.join(ROPE_TYPES)}.")


class RotaryEmbedding:
    """A `Rope` on a device."""

    def __init__(self, rope: Rope, device: torch.device) -> None:
        self._attention_scaling = rope.attention_scaling
        self._frequencies = torch.tensor(rope.frequencies, dtype=torch.float32, device=device)
        self._axes = torch.tensor(rope.axes or [0] * len(rope.frequencies), device=device)

    def cos_sin(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return what `rotate` needs: the cosines, and the sines with their signs, `[tokens, 1, rope_dim]` in fp32.

        `positions` is `[tokens]` or, for a vision-language model, `[tokens, 3]`: in time, rows and columns.
        """
        positions = positions[:, None] if positions.dim() == 1 else positions[:, self._axes]
        angles = positions[:, None].float() * self._frequencies
        cos = angles.cos() * self._attention_scaling
        sin = angles.sin() * self._attention_scaling
        return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


@fused
def rotate(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE to the first `rope_dim` elements of each head. The roll is `rotate_half`, whose sign is in `sin`."""
    rope_dim = cos.shape[-1]
    is_partial = rope_dim < states.shape[-1]
    part = states[..., :rope_dim] if is_partial else states
    rotated = torch.addcmul(part * cos, part.roll(rope_dim // 2, -1), sin).to(states.dtype)
    return torch.cat([rotated, states[..., rope_dim:]], -1) if is_partial else rotated
