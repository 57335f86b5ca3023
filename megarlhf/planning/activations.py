"""An estimate of a pass's activation memory, from what each kind of layer says that it saves for backward."""

from functools import cache
from typing import NamedTuple

from megarlhf.models.architecture import Layer
from megarlhf.models.kinds.kind import ActivationBytes, PassSizes
from megarlhf.parallel.layout import Layout, padded_shard_size
from megarlhf.planning.state import FP32_BYTES
from megarlhf.weights.limits import CHUNK_LOGITS
from megarlhf.weights.weight_map import WeightMap


class Workload(NamedTuple):
    """The size of a forward pass over a DP rank's micro-batches, with or without backward."""

    num_tokens: int  # of a micro-batch, on one CP rank
    num_outputs: int  # those of them that go through the head
    num_micro_batches: int
    itemsize: int
    device: str  # on `cuda` the fused kernels are assumed, which save less
    backward: bool = False
    recompute: bool = False


@cache
def peak_activation_bytes(weight_map: WeightMap, layout: Layout, pp_rank: int, workload: Workload) -> int:
    """Return the peak of a pass on one pipeline stage, above the role's weights, gradients and optimizer."""
    model = weight_map.architecture
    sizes = PassSizes(
        hidden_size=model.hidden_size,
        layout=layout,
        num_tokens=workload.num_tokens,
        itemsize=workload.itemsize,
        is_fused=workload.device == "cuda",
        lora_rank=weight_map.lora.rank if weight_map.lora else 0,
    )
    stage_layers = [model.layers[index] for index in layout.layers(model.num_layers, pp_rank)]
    bytes_by_layer = {layer: _layer_bytes(layer, sizes) for layer in set(stage_layers)}
    layers = [bytes_by_layer[layer] for layer in stage_layers]
    in_flight = _micro_batches_in_flight(layout, pp_rank, workload)
    if not workload.backward:
        saved = 0.0
        temporary = max(layer.saved for layer in layers)
    elif workload.recompute:
        saved = in_flight * len(layers) * sizes.residual
        temporary = max(layer.saved + layer.temporary for layer in layers)
    else:
        saved = in_flight * sum(layer.saved for layer in layers)
        temporary = max(layer.temporary for layer in layers)

    if pp_rank == layout.pp - 1:
        temporary = max(temporary, _head_bytes(weight_map, layout, workload))
    if pp_rank == 0 and workload.backward and not weight_map.lora:
        embedding_gradient = padded_shard_size(model.embedding_rows, layout.tp) * model.hidden_size * workload.itemsize
        temporary = max(temporary, embedding_gradient)
    return int(saved + temporary)


def _micro_batches_in_flight(layout: Layout, pp_rank: int, workload: Workload) -> float:
    """Return how many micro-batches have gone forward through a stage and await backward, in Megatron's schedules."""
    later_stages = layout.pp - pp_rank - 1
    warmup_chunks = 2 * later_stages + (layout.vpp - 1) * layout.pp if layout.vpp > 1 else later_stages
    return min((warmup_chunks + 1) / layout.vpp, workload.num_micro_batches)


def _head_bytes(weight_map: WeightMap, layout: Layout, workload: Workload) -> float:
    """Return the peak in the head, which computes its logits in chunks."""
    model = weight_map.architecture
    hidden_states = (workload.num_tokens + workload.num_outputs) * model.hidden_size * workload.itemsize
    if weight_map.scalar_head:
        return hidden_states

    vocab_shard = padded_shard_size(model.embedding_rows, layout.tp)
    num_logits = min(workload.num_outputs * vocab_shard, CHUNK_LOGITS[workload.device])
    logits = num_logits * workload.itemsize
    if workload.device != "cuda":
        softmax = FP32_BYTES * num_logits
    elif workload.backward:  # fused, it writes only the gradient
        softmax = logits
    else:
        softmax = 0
    if not workload.backward or weight_map.lora:  # the head's weight gets no gradient
        return hidden_states + logits + softmax

    num_weights = vocab_shard * model.hidden_size
    summed_gradient = FP32_BYTES * num_weights  # of the head's weight, over the chunks
    chunk_gradient = num_weights * workload.itemsize
    return hidden_states + summed_gradient + logits + max(softmax, chunk_gradient)


def _layer_bytes(layer: Layer, sizes: PassSizes) -> ActivationBytes:
    """Add up a layer's kinds. Backward goes through one at a time, beside two gradients of the residual stream."""
    parts = [kind.activation_bytes(sizes) for kind in layer.kinds.values()]
    return ActivationBytes(
        sum(part.saved for part in parts), 2 * sizes.residual + max(part.temporary for part in parts)
    )
