"""The memory of the KV cache. What a layer keeps in it, the layer's kind says (`models/kinds/cache_spec.py`).

Full attention has blocks of `BLOCK_SIZE` tokens. A slot holds one token, and is number `block * BLOCK_SIZE + offset`.

A layer with a sliding window has one block of the window's length for each state slot. It is a ring: a sequence's token
number `i` takes the offset `i % window`. A recurrent layer has its state for each state slot (`state_slots.py`).
"""

from collections import abc

import numpy as np
import torch
from torch import Tensor

from megarlhf.engine.routing import route_dtype
from megarlhf.models.kinds.cache_spec import KVSpec
from megarlhf.models.layers.recurrence import Tensors
from megarlhf.models.transformer import Transformer
from megarlhf.parallel.device import to_device
from megarlhf.parallel.world import world
from megarlhf.rollout.cache_budget import CacheCapacity
from megarlhf.rollout.scheduler import BLOCK_SIZE, Sequence
from megarlhf.rollout.state_slots import NUM_RESERVED_SLOTS


def slots_of(blocks: list[int], num_tokens: int) -> list[int]:
    """Return the slots of the first `num_tokens` tokens in `blocks`."""
    slots = np.array(blocks, np.int64)[:, None] * BLOCK_SIZE + np.arange(BLOCK_SIZE)
    return slots.ravel()[:num_tokens].tolist()


def ring_slots_of(state_slot: int, window: int, token_numbers: range) -> list[int]:
    """Return the slots of some of a sequence's tokens in a layer with a sliding window."""
    return [state_slot * window + number % window for number in token_numbers]


class KVCache:
    """This rank's keys, values and states and, with `record_routes`, the MoE experts that each cached token chose.

    `kv` has, by layer, `[2, kv_heads, blocks, block_size, head_dim]`. Latent attention (MLA) has 1 in place of the 2:
    its latent is both key and value. `states` has, by layer, tensors `[state slots, heads, ...]`.
    """

    def __init__(
        self, model: Transformer, capacity: CacheCapacity, max_length: int, record_routes: bool = False
    ) -> None:
        """`max_length` is the most tokens of a prompt and its response together."""
        # An extra block and an extra state slot pad the tables, and take the writes of padding tokens.
        self.null_block = capacity.num_blocks
        num_blocks = capacity.num_blocks + 1
        num_state_slots = capacity.num_states + NUM_RESERVED_SLOTS
        self.null_state_slot = num_state_slots - 1
        self.kv_specs: dict[int, KVSpec] = {}
        self.kv: dict[int, Tensor] = {}
        self.states: dict[int, Tensors] = {}

        def zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
            """Zeros, because masked slots are still multiplied by their weight of zero and must not be NaN."""
            return torch.zeros(shape, dtype=dtype, device=world().device)

        architecture = model.pretrained.architecture
        for layer, spec in architecture.cache_specs(model.mesh.layout.tp, max_length).items():
            if isinstance(spec, KVSpec):
                blocks = (num_state_slots, spec.window) if spec.window else (num_blocks, BLOCK_SIZE)
                self.kv_specs[layer] = spec
                self.kv[layer] = zeros((spec.num_tensors, spec.num_heads, *blocks, spec.head_dim), model.dtype)
            else:
                self.states[layer] = tuple(
                    zeros((num_state_slots, spec.num_heads, *tensor.shape), tensor.dtype(model.dtype))
                    for tensor in spec.tensors
                )

        self._routes: Tensor | None = None  # `[moe_layers, slots, top_k]`
        self._moe_layers = architecture.expert_layers
        if record_routes and (moe := architecture.moe):
            self._routes = zeros((len(moe.layers), num_blocks * BLOCK_SIZE, moe.top_k), route_dtype(moe))

    @property
    def has_states(self) -> bool:
        """Whether any layer uses the state slots."""
        return bool(self.states) or any(spec.window for spec in self.kv_specs.values())

    @property
    def records_routes(self) -> bool:
        """Whether the chosen experts are kept: that was asked for, and the model has MoE layers."""
        return self._routes is not None

    def write_kv(self, layer: int, slots: Tensor, keys_and_values: Tensor) -> None:
        """Write `[2 or 1, tokens, kv_heads, head_dim]` to one slot for each token."""
        self.kv[layer].flatten(2, 3).index_copy_(2, slots, keys_and_values.transpose(1, 2))

    def read_states(self, layer: int, state_slots: Tensor) -> Tensors:
        """Return a copy of a recurrent layer's states in some slots."""
        return tuple(tensor.index_select(0, state_slots) for tensor in self.states[layer])

    def write_states(self, layer: int, state_slots: Tensor, states: abc.Iterable[Tensor]) -> None:
        """Write a recurrent layer's states to some slots."""
        for tensor, values in zip(self.states[layer], states, strict=True):
            tensor.index_copy_(0, state_slots, values)

    def clear_states(self, state_slots: list[int]) -> None:
        """Give some slots the state before a sequence's first token. A ring needs nothing, since none of it is read."""
        if state_slots:
            indices = to_device(state_slots)
            for tensors in self.states.values():
                for tensor in tensors:
                    tensor.index_fill_(0, indices, 0)

    def copy_states(self, copies: list[tuple[int, int]]) -> None:
        """Copy from state slot to state slot, in all layers. All sources are read before any is overwritten."""
        if not copies:
            return
        sources, targets = to_device(list(zip(*copies, strict=True)))
        for layer in self.states:
            self.write_states(layer, targets, self.read_states(layer, sources))
        for layer, rings in self.kv.items():
            if self.kv_specs[layer].window:
                rings.index_copy_(2, targets, rings.index_select(2, sources))

    def write_routes(self, layer: int, slots: Tensor, experts: Tensor) -> None:
        """Write the chosen experts, `[tokens, top_k]`, to one slot for each token."""
        assert self._routes is not None
        self._routes[self._moe_layers.index(layer)].index_copy_(0, slots, experts.to(self._routes.dtype))

    def read_routes(self, finished: list[Sequence]) -> None:
        """Set the `routes` of sequences that have finished a turn, before their blocks are freed.

        They are `[tokens, moe_layers, top_k]`, for the tokens that were fed for a sequence: the prompt's last, and all
        of its own but the last. A prompt's first sample also gets those of the prefilled tokens, in front.
        """
        if self._routes is None or not finished:
            return
        all_slots: list[int] = []
        lengths = []
        for sequence in finished:
            slots = slots_of(sequence.blocks, len(sequence.tokens))
            if sequence.sample_index == 0:
                slots = slots_of(sequence.request.blocks, sequence.request.num_prefilled) + slots
            all_slots += slots
            lengths.append(len(slots))
        all_routes = self._routes[:, to_device(all_slots, torch.long)].transpose(0, 1).cpu()
        for sequence, routes in zip(finished, all_routes.split(lengths), strict=True):
            sequence.routes = routes.numpy()
