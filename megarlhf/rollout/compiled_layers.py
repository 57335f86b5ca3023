"""A decoding step on a CPU with one compiled call for each layer, where a GPU has one CUDA graph for all of them.

With few sequences, most of a plain step goes to Python and to starting small operations. `torch.compile` fuses all
that lies between a layer's products. Layers that are alike share the code, since it gets their cache as an argument.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial

import torch
from torch import Tensor

from megarlhf.models.kernels import compile_function
from megarlhf.models.kinds.attention import Attention
from megarlhf.models.kinds.mlp import MLP
from megarlhf.models.layers.attention_options import AttentionOptions
from megarlhf.models.layers.cpp import HEAD_DIM_MULTIPLE
from megarlhf.models.layers.decoder_layer import DecoderLayer
from megarlhf.models.layers.layer_inputs import LayerInputs
from megarlhf.models.transformer import Transformer
from megarlhf.parallel.world import world
from megarlhf.rollout.cpp_attention import attend_in_place
from megarlhf.rollout.decode_state import DecodeState
from megarlhf.rollout.kv_cache import KVCache


class CompiledLayers:
    """Runs those of a model's layers that can be compiled, against one rollout's KV cache. There may be none."""

    def __init__(self, model: Transformer, kv_cache: KVCache) -> None:
        self._kv = {index: _varying(kv_cache.kv[index].flatten(2, 3), 2) for index in _compilable_layers(model)}
        self._windows = {index: kv_cache.kv_specs[index].window for index in self._kv}
        self._last_shape: torch.Size | None = None

    @contextmanager
    def for_step(self, state: DecodeState, positions: Tensor) -> Iterator[dict[int, Callable[..., Tensor]]]:
        """Yield, by a layer's index, the function that runs it in this decoding step."""
        if not self._kv:
            yield {}
            return
        slots_by_window = {window: _written_and_read_slots(state, window) for window in set(self._windows.values())}
        _varying(positions, 0)

        def run(index: int, layer: DecoderLayer, hidden: Tensor) -> Tensor:
            slots = slots_by_window[self._windows[index]]
            return _compiled_step()(layer, _varying(hidden[:, 0], 0), positions, self._kv[index], *slots)[:, None]

        # With the shapes of the last step, all that the compiled code assumes still holds, and checking it is slow.
        is_like_last = state.block_table.shape == self._last_shape
        self._last_shape = state.block_table.shape
        with torch.compiler.set_stance(skip_guard_eval_unsafe=True) if is_like_last else nullcontext():
            yield {index: partial(run, index) for index in self._kv}


def _compilable_layers(model: Transformer) -> list[int]:
    """Return the layers of plain attention and a dense MLP. TP's collectives would cut any of them into pieces."""
    if not model.compiles or world().device.type != "cpu" or model.mesh.layout.tp > 1:
        return []
    return [
        index
        for index, layer in enumerate(model.pretrained.architecture.layers)
        if type(layer.self_attention) is Attention
        and type(layer.mlp) is MLP
        and not layer.self_attention.qk_norm_across_heads
        and layer.self_attention.head_dim % HEAD_DIM_MULTIPLE == 0
    ]


def _written_and_read_slots(state: DecodeState, window: int | None) -> tuple[Tensor, Tensor]:
    """Return the slot that each sequence writes in the layers with one window, and those that it reads."""
    written = state.ring_slot_mapping(window) if window else state.slot_mapping()
    read = state.in_ring(window) if window else state
    return _varying(written, 0), _varying(read.slots().masked_fill_(~read.visible(), -1), 0, 1)


def _varying(tensor: Tensor, *dims: int) -> Tensor:
    """Tell the compiler which of a tensor's sizes will change, so that it need not compile again when they do."""
    for dim in dims:
        torch._dynamo.maybe_mark_dynamic(tensor, dim)
    return tensor


@cache
def _compiled_step() -> Callable[..., Tensor]:
    return compile_function(_layer_step, size_asserts=False)  # a packed weight has no strides to check


def _layer_step(
    layer: DecoderLayer,
    hidden: Tensor,
    positions: Tensor,
    kv: Tensor,
    written_slots: Tensor,
    read_slots: Tensor,
) -> Tensor:
    """Run one layer on `[seqs, hidden_size]`. `kv` is its cache, `[2, kv_heads, slots, head_dim]`."""

    def write_kv(layer_index: int, key: Tensor, value: Tensor) -> None:
        kv.index_copy_(2, written_slots, torch.stack([key, value]).transpose(1, 2))

    def attend(layer_index: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        return attend_in_place(query, kv, read_slots, options)

    inputs = LayerInputs(positions=positions, attend=attend, scan=_no_scan, write_kv=write_kv, from_cache=True)
    return layer.transform(hidden[:, None], inputs)[:, 0]


def _no_scan(*arguments: object) -> Tensor:
    raise AssertionError("A recurrent layer is never compiled.")
