"""A twin of the two functions of flash-linear-attention 0.6.2 that the product calls. It refuses what they refuse.

It also refuses what they would take and get wrong: shapes that they do not check, float32, which they round to TF32,
and odd head sizes. It is there only within `installed()`, since Transformers would take it up too.
"""

import sys
from contextlib import contextmanager
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from packaging.version import Version

from tests.simulated_gpu.kernels import require, twin

_INPUTS = "Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor initial, Tensor starts"


@contextmanager
def installed():
    """Within a block, the product finds the package."""
    from megarlhf.models import kernels

    functions = SimpleNamespace(
        chunk_gated_delta_rule=chunk_gated_delta_rule, fused_recurrent_gated_delta_rule=fused_recurrent_gated_delta_rule
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "fla.ops.gated_delta_rule", functions)
        patch.setattr(kernels, "_flash_linear_attention_version", lambda: Version("0.6.2"))
        yield


def chunk_gated_delta_rule(
    q,
    k,
    v,
    g,
    beta,
    *,
    initial_state,
    output_final_state=False,
    use_qk_l2norm_in_kernel=False,
    cu_seqlens,
    chunk_indices=None,
    chunk_size=64,
):
    _check_inputs(q, k, v, g, beta, initial_state, len(cu_seqlens) - 1)
    require(len(q) == 1, "With cu_seqlens, the batch size must be 1")
    require(chunk_size in (16, 32, 64), "chunk_size must be 16, 32 or 64")
    require(k.shape[3] <= 256, "The key size must be at most 256")
    require(k.shape[3] % 2 == v.shape[3] % 2 == 0, "CUDA error: an illegal memory access, at an odd head size")
    require(q.dtype == torch.bfloat16, "The products would round float32 to TF32")
    if chunk_indices is None:
        cu_seqlens.tolist()  # the real function waits for the device to count the chunks
    else:
        check_chunk_indices(cu_seqlens, chunk_indices, chunk_size)
    if use_qk_l2norm_in_kernel:  # a kernel of its own, which rounds its results
        q, k = _unit_length(q).to(q.dtype), _unit_length(k).to(k.dtype)
    output, final = _Rule.apply(q[0], k[0], v[0], g[0], beta[0], initial_state, cu_seqlens)
    return output[None], final if output_final_state else None


def fused_recurrent_gated_delta_rule(
    q, k, v, g, *, beta, initial_state, output_final_state=False, use_qk_l2norm_in_kernel=False
):
    _check_inputs(q, k, v, g, beta, initial_state, len(q))
    require(not (torch.is_grad_enabled() and q.requires_grad), "The recurrent kernel has no backward")
    if use_qk_l2norm_in_kernel:
        q, k = _unit_length(q), _unit_length(k)
    starts = torch.arange(len(q) + 1, device=q.device) * q.shape[1]
    output, final = delta_rule_forward(*(x.flatten(0, 1) for x in (q, k, v, g, beta)), initial_state, starts)
    return output.view(v.shape), final if output_final_state else None


def _check_inputs(q, k, v, g, beta, initial_state, num_sequences):
    require(q.dim() == v.dim() == 4 and q.shape == k.shape, "q and k must be [B, T, H, K]")
    require(v.shape[:2] == k.shape[:2] and v.shape[2] % k.shape[2] == 0, "v must be [B, T, HV, V], where H divides HV")
    require(g.shape == beta.shape == v.shape[:3], "g and beta must be [B, T, HV]")
    require(q.dtype == k.dtype == v.dtype, "q, k and v must have one dtype")
    state_shape = (num_sequences, v.shape[2], k.shape[3], v.shape[3])
    require(initial_state.shape == state_shape, "The initial state must be [N, HV, K, V]")


def _unit_length(x):
    return x.float() * (x.float().square().sum(-1, keepdim=True) + 1e-6).rsqrt()


@twin("(Tensor starts, Tensor chunk_indices, int chunk_size) -> ()")
def check_chunk_indices(starts, chunk_indices, chunk_size):
    """The kernels trust this table, and leave the tokens of a chunk that it lacks undefined."""
    lengths = starts.diff().tolist()
    expected = [[run, at // chunk_size] for run, length in enumerate(lengths) for at in range(0, length, chunk_size)]
    require(chunk_indices.tolist() == expected, "chunk_indices must list each chunk's sequence, and its place there")


def _per_value_head(q, k, v, g, beta):
    """Return `[tokens, value heads, rows, columns]` in fp32: q, k and v as rows, and decays and betas as scalars."""
    q, k = (x.float().repeat_interleave(v.shape[1] // x.shape[1], 1)[:, :, None] for x in (q, k))
    return q / q.shape[3] ** 0.5, k, v.float()[:, :, None], g.float().exp()[..., None, None], beta[..., None, None]


def _walk(k, v, decay, beta, state, tokens):
    """Yield each token of a sequence, with the decayed state, that state's error for its key, and the new state."""
    for at in tokens:
        decayed = decay[at] * state
        error = v[at] - k[at] @ decayed
        state = decayed + k[at].mT * (beta[at] * error)
        yield at, decayed, error, state


@twin(f"({_INPUTS}) -> (Tensor, Tensor)")
def delta_rule_forward(q, k, v, g, beta, initial, starts):
    require((starts[0], starts[-1]) == (0, len(q)), "cu_seqlens must run from 0 to the number of tokens")
    output, final = v.new_empty(v.shape), initial.float().clone(memory_format=torch.contiguous_format)
    queries, *others = _per_value_head(q, k, v, g, beta)
    for sequence, bounds in enumerate(pairwise(starts.tolist())):
        for at, _, _, state in _walk(*others, initial[sequence].float(), range(*bounds)):
            output[at] = (queries[at] @ state)[:, 0]
            final[sequence] = state
    return output, final


@twin(f"(Tensor grad, Tensor grad_final, {_INPUTS}) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)")
def delta_rule_backward(grad, grad_final, q, k, v, g, beta, initial, starts):
    queries, keys, values, decays, betas = per_head = _per_value_head(q, k, v, g, beta)
    dq, dk, dv, dg, dbeta = (torch.empty(x.shape) for x in per_head)
    grad, d_initial = grad.float()[:, :, None], torch.empty(initial.shape)
    for sequence, bounds in enumerate(pairwise(starts.tolist())):
        d_state = grad_final[sequence]
        steps = list(_walk(keys, values, decays, betas, initial[sequence].float(), range(*bounds)))
        for at, decayed, error, state in reversed(steps):
            dq[at] = grad[at] @ state.mT / q.shape[2] ** 0.5
            d_state = d_state + queries[at].mT * grad[at]
            d_correction = keys[at] @ d_state
            dbeta[at] = d_correction @ error.mT
            dv[at] = betas[at] * d_correction
            dk[at] = (betas[at] * error) @ d_state.mT - dv[at] @ decayed.mT
            d_decayed = d_state - keys[at].mT * dv[at]
            dg[at] = (d_decayed * decayed).sum((1, 2), keepdim=True)
            d_state = decays[at] * d_decayed
        d_initial[sequence] = d_state
    dq, dk = (x.view(*q.shape[:2], -1, q.shape[2]).sum(2) for x in (dq, dk))
    pairs = zip((dq, dk, dv, dg, dbeta), (q, k, v, g, beta), strict=True)
    return *(gradient.view(x.shape).to(x.dtype) for gradient, x in pairs), d_initial


class _Rule(torch.autograd.Function):
    @staticmethod
    def forward(ctx, *inputs):
        ctx.save_for_backward(*inputs)
        return delta_rule_forward(*inputs)

    @staticmethod
    def backward(ctx, grad, grad_final):
        return *delta_rule_backward(grad, grad_final, *ctx.saved_tensors), None
