"""How one Megatron parameter is fused from Hugging Face tensors, and split over the ranks of any layout.

A parameter is split in *units*, the smallest parts that stay on one rank: a KV group in attention, one neuron of an
MLP, one row of the embedding, or one expert. Each rank has room for the same number of units, and takes them in order.

For example, `linear_qkv.weight` of a model with 3 KV groups fuses `q_proj`, `k_proj` and `v_proj`. At TP 2:

    TP rank 0    q of group 0, k0, v0,   q of group 1, k1, v1
    TP rank 1    q of group 2, k2, v2,   padding

Where the ranks do not divide the units, or a shard is rounded up for the tensor cores, the last ranks have such
padding, which no shard slice fills. It holds zeros, gets no gradient, and so stays zero. Attention is padded by whole
KV groups for that reason: a zero query head beside real keys and values would output their mean, and start to learn.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, islice, pairwise

from megarlhf.parallel.layout import Layout, RankCoords, ceil_div, padded_shard_size
from megarlhf.weights.shard_slice import Box, Shape, ShardSlice, whole_box


@dataclass(frozen=True, eq=False)
class ParamSpec:
    """One Megatron parameter, the Hugging Face tensors that it is made of, and how ranks split it."""

    parameter: str
    tensors: dict[str, Shape]  # in the order in which they are fused
    layer: int  # the parameter lives on the PP rank that has this layer
    units: int | None = None  # how many the ranks split among them; None if every TP rank has the whole parameter
    dim: int = 0  # along which the tensors are fused and split: 0 if column-parallel, 1 if row-parallel
    interleaved: bool = False  # the tensors alternate unit by unit, as QKV does; else they follow each other
    # For a tensor that is itself fused from sections, such as all queries, all keys and all values: their sizes along
    # `dim`. Each section is split into the units like a tensor of its own.
    sections: dict[str, tuple[int, ...]] = field(default_factory=dict)
    experts: bool = False  # a unit is one expert's whole tensors, and they are split over TP x EP ranks, not TP
    aligned: bool = False  # a unit is one row or column, and a rank's shard is padded for the tensor cores
    is_router_bias: bool = False  # DeepSeek-V3's: it has no gradient, is fp32 in any model, and is never sharded
    is_linear: bool = False  # the weight of linear layers in the decoder, which LoRA can adapt
    is_adapter: bool = False  # a LoRA adapter's A or B
    initial_value: float | None = None  # of all of its elements in a model with random weights, if it is not the usual

    @property
    def sharding_key(self) -> Hashable:
        """All that decides how it is split. Specs with equal keys differ only in their names and their layer."""
        shapes = tuple(self.tensors.values())
        flags = self.interleaved, self.experts, self.aligned, self.is_router_bias
        return shapes, tuple(self.sections.values()), self.units, self.dim, flags

    def shape(self, layout: Layout) -> Shape:
        """Return the shape of the parameter that each rank computes with, padding included."""
        shape = list(self._fused_shape)
        if self.units:
            unit_size = shape[self.dim] // self.units
            shape[self.dim] = unit_size * self.units_per_rank(layout)
        return tuple(shape)

    def units_per_rank(self, layout: Layout) -> int:
        """Return how many units each rank has room for."""
        return self._units_among(layout.tp * layout.ep if self.experts else layout.tp)

    def stored_region(self, layout: Layout, coords: RankCoords) -> Box:
        """Return the region of the parameter that a rank stores: all of it, unless FSDP shards it.

        FSDP splits the rows as `torch.chunk` does, over the ranks that would otherwise have equal copies.
        """
        rows, *other_dims = whole_box(self.shape(layout))
        if coords.fsdp_size > 1 and not self.is_router_bias:
            ep = layout.ep if self.experts else 1  # so many neighbouring DP ranks hold different experts
            rows_per_rank = ceil_div(len(rows), coords.fsdp_size // ep)
            start = coords.dp_cp_rank // ep * rows_per_rank
            rows = rows[start : start + rows_per_rank]
        return (rows, *other_dims)

    def shard_slices(self, layout: Layout, coords: RankCoords) -> list[ShardSlice]:
        """Return the shard slices that a rank stores of this parameter. Under FSDP, offsets are within its region."""
        if self.experts:
            slices = list(self._expert_slices(layout, coords))
        else:
            slices = list(self._tp_slices(layout.tp, coords.tp_rank))
        if coords.fsdp_size == 1:
            return slices
        region = self.stored_region(layout, coords)
        parts = (shard_slice.within(region) for shard_slice in slices)
        return [part for part in parts if part]

    @cached_property
    def _fused_shape(self) -> Shape:
        """The shape of all the tensors, concatenated along `dim`."""
        shapes = list(self.tensors.values())
        fused_shape = list(shapes[0])
        fused_shape[self.dim] = sum(shape[self.dim] for shape in shapes)
        return tuple(fused_shape)

    @cached_property
    def _all_sections(self) -> list[tuple[str, range]]:
        """Each tensor's name with the indices, along `dim`, of each of its sections. Most tensors are one section."""
        return [
            (name, range(start, stop))
            for name, shape in self.tensors.items()
            for start, stop in pairwise(accumulate(self.sections.get(name, [shape[self.dim]]), initial=0))
        ]

    def _units_among(self, num_ranks: int) -> int:
        """Return how many units each of `num_ranks` ranks has room for."""
        if self.aligned:
            return padded_shard_size(self.units or 1, num_ranks)
        return ceil_div(self.units or 1, num_ranks)

    def _tp_slices(self, tp: int, tp_rank: int) -> Iterator[ShardSlice]:
        """Yield a TP rank's shard slices. A replicated parameter counts as one unit, which every rank takes."""
        num_units = self.units or 1
        units_per_rank = self._units_among(tp)
        first_unit = tp_rank * units_per_rank if self.units else 0
        end_unit = min(first_unit + units_per_rank, num_units)
        units_per_slice = 1 if self.interleaved else units_per_rank

        position = 0  # along `dim` of the parameter
        for unit in range(first_unit, end_unit, units_per_slice):
            for name, section in self._all_sections:
                unit_size = len(section) // num_units
                box = list(whole_box(self.tensors[name]))
                box[self.dim] = section[unit * unit_size : min(unit + units_per_slice, end_unit) * unit_size]
                offset = [0] * len(box)
                offset[self.dim] = position
                yield ShardSlice(name, tuple(box), self.parameter, tuple(offset))
                position += units_per_slice * unit_size  # past any padding too

    def _expert_slices(self, layout: Layout, coords: RankCoords) -> Iterator[ShardSlice]:
        """Yield the whole tensors of a rank's experts, which are stacked along the parameter's rows."""
        assert self.units
        experts_per_rank = ceil_div(self.units, layout.tp * layout.ep)
        tensors_per_rank = experts_per_rank * len(self.tensors) // self.units
        first_tensor = coords.expert_rank * tensors_per_rank
        local_tensors = islice(self.tensors.items(), first_tensor, first_tensor + tensors_per_rank)
        stored_rows = self.stored_region(layout, coords)[0]
        for index, (name, shape) in enumerate(local_tensors):
            first_row = index * shape[0]
            # Under FSDP most of them are stored on other ranks, and skipping those here saves time.
            if stored_rows.start < first_row + shape[0] and first_row < stored_rows.stop:
                yield ShardSlice(name, whole_box(shape), self.parameter, (first_row, *[0] * (len(shape) - 1)))
