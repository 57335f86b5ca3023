"""The gated delta rule by flash-linear-attention's Triton kernels, with the arguments and results of `delta_rule.py`.

Those kernels take `[batch, tokens, heads, ...]`, in which a key head's value heads are neighbours, as they are here.
They scale the queries and keys themselves. The package is optional, so it is imported at the first call.
"""

from itertools import accumulate
from typing import Any

from torch import Tensor

from megarlhf.models.layers.delta_rule import DeltaInputs
from megarlhf.models.layers.recurrence import Runs
from megarlhf.parallel.device import to_device
from megarlhf.parallel.layout import ceil_div

_KERNEL_CHUNK_SIZE = 64


def flash_delta_rule(inputs: DeltaInputs, matrices: Tensor, runs: Runs) -> tuple[Tensor, Tensor]:
    """Apply the rule to some runs of tokens, each from its own matrices. Gradients flow through both results."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    cu_seqlens, chunk_indices = runs.derived(_chunk_tables)
    output, final_matrices = chunk_gated_delta_rule(
        **_kernel_arguments(inputs, matrices, unit_dim=0),
        cu_seqlens=cu_seqlens,
        chunk_indices=chunk_indices,
        chunk_size=_KERNEL_CHUNK_SIZE,
    )
    return output.view(inputs.value.shape), final_matrices.view(matrices.shape)


def flash_delta_rule_step(inputs: DeltaInputs, matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Apply the rule to one token of each sequence. That is one launch with no autotuning, which a graph captures."""
    from fla.ops.gated_delta_rule import fused_recurrent_gated_delta_rule

    output, new_matrices = fused_recurrent_gated_delta_rule(**_kernel_arguments(inputs, matrices, unit_dim=1))
    return output.view(inputs.value.shape), new_matrices.view(matrices.shape)


def _kernel_arguments(inputs: DeltaInputs, matrices: Tensor, unit_dim: int) -> dict[str, Any]:
    """Return the arguments that both kernels take. `unit_dim` is 0 for a batch of one, or 1 for one token each."""
    return {
        "q": inputs.query.unsqueeze(unit_dim),
        "k": inputs.key.unsqueeze(unit_dim),
        "v": inputs.value.flatten(1, 2).unsqueeze(unit_dim),
        "g": inputs.log_decay.flatten(1, 2).unsqueeze(unit_dim),
        "beta": inputs.beta.flatten(1, 2).unsqueeze(unit_dim),
        "initial_state": matrices.flatten(1, 2),
        "output_final_state": True,
        "use_qk_l2norm_in_kernel": True,
    }


def _chunk_tables(lengths: list[int]) -> tuple[Tensor, Tensor]:
    """Return where the runs start, and for each chunk its run and its place in that run.

    The package can work out the second from the first, but the host would wait for the device while it does.
    """
    chunks = [
        (run, place) for run, length in enumerate(lengths) for place in range(ceil_div(length, _KERNEL_CHUNK_SIZE))
    ]
    return to_device(list(accumulate(lengths, initial=0))), to_device(chunks)
