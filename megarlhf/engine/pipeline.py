"""Running micro-batches through Megatron's schedules: without a pipeline, 1F1B, or interleaved 1F1B."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.pipeline_parallel import schedules
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from torch import Tensor, nn

from megarlhf.engine.packing import MicroBatch
from megarlhf.models.kernels import compiling_on_cpu
from megarlhf.models.transformer import Transformer
from megarlhf.parallel.world import world

# From a micro-batch and the number of a model chunk (a virtual pipeline stage): the chunk's hidden states, and the
# function that the last chunk's hidden states are given to, for the loss.
ForwardStep = Callable[[MicroBatch, int], tuple[Tensor, Callable[[Tensor], Any]]]


def forward_backward(
    model: Transformer, micro_batches: Sequence[MicroBatch], forward_step: ForwardStep, forward_only: bool
) -> list[Any]:
    """Run the forward passes and, unless `forward_only`, backward. The last stage returns the metrics."""
    layout = model.mesh.layout
    chunks = [_ModelChunk(model, number) for number in range(layout.vpp)]
    if layout.pp == 1:
        schedule = schedules.forward_backward_no_pipelining
    elif layout.vpp == 1:
        schedule = schedules.forward_backward_pipelining_without_interleaving
    else:
        schedule = schedules.forward_backward_pipelining_with_interleaving
    if layout.pp > 1:
        schedule = partial(schedule, p2p_communicator=_KnownShapeCommunicator(model, micro_batches))

    with torch.set_grad_enabled(not forward_only), compiling_on_cpu(model.compiles):
        return schedule(
            forward_step_func=lambda data_iterator, chunk: forward_step(next(data_iterator), chunk.number),
            data_iterator=[iter(micro_batches) for _ in chunks],
            model=chunks,
            num_microbatches=len(micro_batches),
            seq_length=layout.token_multiple,  # unused: the communicator knows each micro-batch's length
            micro_batch_size=1,
            forward_only=forward_only,
            pg_collection=model.mesh.megatron_groups,
        )


class _ModelChunk(nn.Module):
    """One virtual pipeline stage of the model, with the attributes that Megatron's schedules read."""

    def __init__(self, model: Transformer, number: int) -> None:
        super().__init__()
        self.number = number
        self.config = model.config
        self.model_type = model.model_type
        self.set_input_tensor = lambda tensors: model.blocks[number].set_input_tensor(tensors[0])


class _KnownShapeCommunicator(P2PCommunicator):
    """Sends hidden states and their gradients between stages, without Megatron's exchange of shapes beforehand.

    Every stage has packed the same micro-batches, so it knows each one's length. The order of the messages is ours too:
    with two interleaved stages both neighbours are one rank, and Megatron's order mixes up the two directions.
    """

    def __init__(self, model: Transformer, micro_batches: Sequence[MicroBatch]) -> None:
        super().__init__(model.mesh.pp_group, model.config)
        mesh = model.mesh
        layout = mesh.layout
        sequence_shards = layout.cp * (layout.tp if model.config.sequence_parallel else 1)

        def shapes(num_chunks: int) -> Iterator[tuple[int, int, int]]:
            """Yield shapes in the schedule's order: `pp` micro-batches go through one chunk, and then the next."""
            for start in range(0, len(micro_batches), layout.pp):
                for _ in range(num_chunks):
                    for micro_batch in micro_batches[start : start + layout.pp]:
                        yield micro_batch.num_tokens // sequence_shards, 1, model.config.hidden_size

        # The model's very first chunk receives no hidden states, and its very last no gradients.
        self._hidden_shapes = shapes(layout.vpp - 1 if mesh.is_first_stage else layout.vpp)
        self._gradient_shapes = shapes(layout.vpp - 1 if mesh.is_last_stage else layout.vpp)

    def _communicate(
        self,
        *,
        tensor_send_next: Tensor | None,
        tensor_send_prev: Tensor | None,
        recv_prev: bool,
        recv_next: bool,
        **unused: Any,
    ) -> tuple[Tensor | None, Tensor | None, None]:
        """Megatron's hook for one exchange with the neighbours. Returns what the previous and the next stage sent."""
        new_buffer = partial(torch.empty, dtype=self.config.pipeline_dtype, device=world().device, requires_grad=True)
        hidden = new_buffer(next(self._hidden_shapes)) if recv_prev else None
        gradients = new_buffer(next(self._gradient_shapes)) if recv_next else None
        messages = (
            (dist.isend, tensor_send_next, self.next_rank),
            (dist.irecv, hidden, self.prev_rank),
            (dist.isend, tensor_send_prev, self.prev_rank),
            (dist.irecv, gradients, self.next_rank),
        )
        ops = [dist.P2POp(op, tensor, peer, self.pp_group) for op, tensor, peer in messages if tensor is not None]
        if ops:
            for request in dist.batch_isend_irecv(ops):
                request.wait()
        return hidden, gradients, None
