"""The paged KV cache, and the attention that writes to it and reads from it."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from megarlhf.models.attention import Attend, Segment
from megarlhf.models.transformer import Transformer
from megarlhf.models.weight_map import share
from megarlhf.parallel.world import world
from megarlhf.rollout.scheduler import PAGE, Request, Sample

# All but cuDNN's, which builds a plan for each new shape; in decoding, the shape changes at nearly every token.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def _shape(model: Transformer, pages: int) -> tuple[int, ...]:
    sizes = model.source.architecture
    return sizes.layers, 2, share(sizes.kv_heads, model.mesh.layout.tp), pages, PAGE, sizes.head_dim


def page_bytes(model: Transformer) -> int:
    return math.prod(_shape(model, 1)) * model.dtype.itemsize


class PagedCache:
    def __init__(self, model: Transformer, pages: int) -> None:
        self._model, self._device = model, world().device
        # Zeros, because masked slots are still multiplied by their weight of zero and must not be NaN.
        self._store = torch.zeros(_shape(model, pages), dtype=model.dtype, device=self._device)

    def prefill(self, requests: list[Request]) -> Tensor:
        """Run the prompts as one packed row. Returns the hidden state at the end of each."""
        lengths = [len(request.prompt) for request in requests]
        tokens = np.concatenate([request.prompt for request in requests])
        positions = np.concatenate([np.arange(length) for length in lengths])
        pages = np.concatenate([np.repeat(request.pages, PAGE)[: len(request.prompt)] for request in requests])
        attend = self._model.packed_attention([Segment(length) for length in lengths])
        attend = self._writing(pages * PAGE + positions % PAGE, attend)
        return self._model(self._put(tokens), self._put(positions), attend, self._put(np.cumsum(lengths) - 1))

    def decode(self, samples: list[Sample]) -> Tensor:
        """Feed each sample its newest token. Returns the hidden states."""
        tokens, fed, prompt, first = np.array(
            [(s.tokens[-1], len(s.tokens) - 1, len(s.request.prompt), len(s.request.pages) * PAGE) for s in samples]
        ).T.copy()
        cursor = first + fed  # the new token's slot, counted along the sample's own page table
        width = int(cursor.max()) // PAGE + 1
        table = np.zeros((len(samples), width), np.int64)
        for row, sample in zip(table, samples, strict=True):
            row[: len(sample.table)] = sample.table[:width]
        pages, slots = self._put(table.ravel()), torch.arange(width * PAGE, device=self._device)
        prompt_end, own_start, own_end = self._put(np.stack([prompt, first, cursor]))[:, :, None]
        visible = (slots < prompt_end) | ((own_start <= slots) & (slots <= own_end))
        mask = torch.where(visible, 0.0, -math.inf).to(self._store.dtype)[None, :, None]

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            # Each KV head is a batch entry, each sample a head, and the query heads that share keys a sequence.
            keys, values = self._store[layer].index_select(2, pages).unflatten(2, table.shape).flatten(3, 4)
            grouped = query.unflatten(1, (len(keys), -1)).transpose(0, 1)
            return F.scaled_dot_product_attention(grouped, keys, values, mask).transpose(0, 1).flatten(1, 2)

        written = table[np.arange(len(samples)), cursor // PAGE] * PAGE + cursor % PAGE
        with sdpa_kernel(_KERNELS):
            return self._model(self._put(tokens), self._put(prompt + fed), self._writing(written, attend))

    def _writing(self, slots: np.ndarray, attend: Attend) -> Attend:
        """`attend`, after the new keys and values have gone into these slots."""
        index = self._put(slots)

        def write_and_attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            self._store[layer].flatten(2, 3).index_copy_(2, index, torch.stack([key, value]).transpose(1, 2))
            return attend(layer, query, key, value)

        return write_and_attend

    def _put(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device)
