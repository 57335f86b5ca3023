"""Quantised checkpoints, which are dequantised as they are read: block-scaled FP8, and gpt-oss's MXFP4."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megarlhf.errors import UserError
from megarlhf.parallel.layout import ceil_div
from megarlhf.weights.headers import MXFP4_BLOCKS, MXFP4_SCALES, Header, StoredTensor
from megarlhf.weights.shard_slice import Box, Shape

_FP8_SCALES = "_scale_inv"  # appended to an FP8 weight's key, it names the factors of that weight's blocks
_MXFP4_BLOCK_SIZE = 32  # the values that share one scale, two to a byte
_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by a value's three low bits; the fourth is its sign
_E8M0_BIAS = 127  # a scale is 2 to the power of its byte, less this


def check_quantization(config: dict[str, Any]) -> None:
    """Refuse a `config.json` that declares a quantisation which cannot be read."""
    quantization = config.get("quantization_config")
    if not quantization:
        return
    method = quantization.get("quant_method")
    if method != "mxfp4" and not (method == "fp8" and quantization.get("weight_block_size")):
        raise UserError(
            "of quantised weights, only block-scaled FP8 and gpt-oss's MXFP4 are supported. Use the model's bf16, fp16 "
            "or fp32 release."
        )


def dequantized(headers: Iterable[Header], config: dict[str, Any]) -> list[StoredTensor]:
    """Return the tensors of a checkpoint with this `config.json`, each quantised one joined with its scales."""
    by_key = {header.key: header for header in headers}
    block_size = (config.get("quantization_config") or {}).get("weight_block_size")
    tensors: dict[str, StoredTensor] = dict(by_key)
    for key, header in sorted(by_key.items()):
        if header.dtype == torch.float8_e4m3fn:
            tensors[key] = Fp8Tensor.checked(header, by_key, block_size)
            del tensors[key + _FP8_SCALES]
        elif header.dtype == torch.uint8 and key.endswith(MXFP4_BLOCKS):
            tensors[key] = Mxfp4Tensor.checked(header, by_key)
            del tensors[tensors[key].key + MXFP4_SCALES]
    return list(tensors.values())


class Fp8Tensor(NamedTuple):
    """A matrix, or a stack of them, in FP8, with a scale for each block of rows and columns."""

    values: Header
    scales: Header
    block_shape: Shape

    @classmethod
    def checked(cls, values: Header, headers: Mapping[str, Header], block_size: list[int] | None) -> "Fp8Tensor":
        """Return an FP8 weight with its scales, and refuse one that does not have a scale for each of its blocks."""
        scales = headers.get(values.key + _FP8_SCALES)
        if scales and block_size and len(values.shape) >= 2:
            block_shape = (*[1] * (len(values.shape) - 2), *block_size)
            if scales.shape == tuple(map(ceil_div, values.shape, block_shape)):
                return cls(values, scales, block_shape)
        raise UserError(
            f"{values.key} is stored in FP8, and needs {values.key}{_FP8_SCALES}, with a scale for each block of "
            "quantization_config.weight_block_size. Download the model and its config.json again."
        )

    @property
    def key(self) -> str:
        return self.values.key

    @property
    def shape(self) -> Shape:
        return self.values.shape

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16

    def read(self, box: Box) -> Tensor:
        blocks = tuple(map(_blocks_around, box, self.block_shape))
        scales = self.scales.read(blocks)
        for dim, (side, size) in enumerate(zip(box, self.block_shape, strict=True)):
            scales = scales.index_select(dim, torch.arange(side.start, side.stop) // size - blocks[dim].start)
        return self.values.read(box).float() * scales


class Mxfp4Tensor(NamedTuple):
    """A stack of experts' matrices in MXFP4: 4-bit floats, in blocks along the inputs that each share a power of two.

    The blocks are stored as `[experts, outputs, blocks, bytes]`. The tensor is `[experts, inputs, outputs]`, as an
    unquantised checkpoint has it.
    """

    blocks: Header
    scales: Header

    @classmethod
    def checked(cls, blocks: Header, headers: Mapping[str, Header]) -> "Mxfp4Tensor":
        """Return an MXFP4 weight with its scales, and refuse one that does not have a scale for each of its blocks."""
        scales_key = blocks.key.removesuffix(MXFP4_BLOCKS) + MXFP4_SCALES
        scales = headers.get(scales_key)
        has_whole_blocks = blocks.shape[3:] == (_MXFP4_BLOCK_SIZE // 2,)
        if not (has_whole_blocks and scales and scales.dtype == torch.uint8 and scales.shape == blocks.shape[:3]):
            raise UserError(
                f"{blocks.key} is stored in MXFP4, and needs {scales_key}, with a byte for each block of "
                f"{_MXFP4_BLOCK_SIZE} values. Download the model again."
            )
        return cls(blocks, scales)

    @property
    def key(self) -> str:
        return self.blocks.key.removesuffix(MXFP4_BLOCKS)

    @property
    def shape(self) -> Shape:
        num_experts, num_outputs, num_blocks = self.scales.shape
        return num_experts, num_blocks * _MXFP4_BLOCK_SIZE, num_outputs

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16  # which holds the values exactly

    def read(self, box: Box) -> Tensor:
        experts, inputs, outputs = box
        blocks = _blocks_around(inputs, _MXFP4_BLOCK_SIZE)
        packed = self.blocks.read((experts, outputs, blocks))
        codes = torch.stack([packed & 0xF, packed >> 4], -1).flatten(-2)  # a byte's low half comes first
        magnitudes = torch.tensor(_E2M1_MAGNITUDES)
        exponents = self.scales.read((experts, outputs, blocks)).float() - _E8M0_BIAS
        values = torch.cat([magnitudes, -magnitudes])[codes.int()] * exponents.exp2()[..., None]
        first_input = inputs.start - blocks.start * _MXFP4_BLOCK_SIZE
        return values.flatten(2).narrow(2, first_input, len(inputs)).mT


def _blocks_around(indices: range, block_size: int) -> range:
    """Return the blocks in which these indices lie."""
    return range(indices.start // block_size, ceil_div(indices.stop, block_size))
