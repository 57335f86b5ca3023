"""An estimate of the memory that a pass works in, from the tensors that our layers keep for backward."""

from functools import cache
from typing import NamedTuple

from megarlhf.models.architecture import Architecture
from megarlhf.models.limits import CHUNK_LOGITS
from megarlhf.models.weight_map import WeightMap
from megarlhf.parallel.layout import Layout, share

_IMBALANCE = 1.25  # the busiest rank's experts, over the mean


class Pass(NamedTuple):
    tokens: int  # of a row, on one rank of CP
    rows: int  # of a replica
    itemsize: int
    device: str  # on `cuda` the fast paths are assumed, which keep less
    learns: bool = False
    recompute: bool = False


@cache
def working_bytes(weights: WeightMap, layout: Layout, stage: int, work: Pass) -> int:
    model, tokens, itemsize = weights.architecture, work.tokens, work.itemsize
    stream = model.hidden * itemsize / (layout.tp if layout.sequence_parallel else 1)
    costs = {sparse: _layer(model, layout, work, stream, sparse) for sparse in (False, True)}
    layers = [costs[layer in model.expert_layers] for layer in layout.layers(model.layers, stage)]
    held, passing = 0.0, max(layers) * tokens
    if work.learns:
        # Runs of layers that have gone forward and wait for their backward, by Megatron's schedules.
        later = layout.pp - stage - 1
        waiting = 1 + (2 * later + (layout.vpp - 1) * layout.pp if layout.vpp > 1 else later)
        rows = min(waiting / layout.vpp, work.rows)
        held = rows * tokens * (stream * len(layers) if work.recompute else sum(layers))
        passing *= 1.3 if work.recompute else 0.3  # a layer's gradients, and the layer itself if it is redone
    table = share(model.embedding_rows, layout.tp)
    if stage == layout.pp - 1:
        head = 2 * tokens * model.hidden * itemsize
        if not weights.scalar_head:  # a chunk's products, in fp32 too; and the gradient of the head's weight
            head += min(tokens * table, CHUNK_LOGITS[work.device]) * (4 + itemsize)
            head += work.learns * table * model.hidden * (4 + itemsize)
        passing = max(passing, head)
    return int(held + max(passing, (work.learns and stage == 0) * table * model.hidden * itemsize))


def _layer(model: Architecture, layout: Layout, work: Pass, stream: float, sparse: bool) -> float:
    """Bytes a token."""
    # How many times its own width each keeps: a norm with what follows it; SwiGLU with the product after it; queries
    # and mixed values; and keys and values, which are copied for each response, or for each tile of queries.
    norm, swiglu, queries, keys = (2, 3, 2, 4) if work.device == "cuda" else (3, 5, 3, 11)
    tp, kv_heads = layout.tp, share(model.kv_heads, layout.tp)
    heads = kv_heads * model.heads // model.kv_heads
    widths: float = (
        queries * heads + keys * kv_heads + model.qk_norm * (norm - 1) * (heads + kv_heads)
    ) * model.head_dim
    if latent := model.latent:
        widths += norm * (latent.rank + (latent.query_rank or 0)) / tp + heads * latent.value_dim
    if not (sparse and (experts := model.experts)):
        return 2 * norm * stream + (widths + swiglu * share(model.ffn, tp)) * work.itemsize
    routed = experts.active * (model.hidden + swiglu * experts.ffn) / tp * (_IMBALANCE if tp * layout.ep > 1 else 1)
    router = 4 * (model.hidden + experts.count) / tp
    return 2 * norm * stream + router + (widths + routed + swiglu * share(experts.shared_ffn, tp)) * work.itemsize
