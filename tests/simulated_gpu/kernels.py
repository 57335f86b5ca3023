"""Plain PyTorch twins of the kernels that only CUDA has. Each refuses what the real one refuses.

What a real kernel leaves undefined is NaN here. A twin's temporaries are host memory, and so are not counted.
"""

import math
from itertools import pairwise

import torch
import triton

_twins = torch.library.Library("simulated_gpu", "FRAGMENT")
_aten = torch.library.Library("aten", "IMPL")
_QUERIES_AT_ONCE = 96


def twin(schema):
    """Make a function of CPU tensors into one kernel of the simulated device, which a graph can record."""

    def register(function):
        _twins.define(function.__name__ + schema)
        _twins.impl(function.__name__, function, "CPU")
        return getattr(torch.ops.simulated_gpu, function.__name__).default

    return register


def require(condition, message):
    if not condition:
        raise RuntimeError(message)


# Flash attention over sequences of different lengths

_FLASH_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor q_starts, Tensor k_starts, int max_q, int max_k, bool causal, int reach"
)


def _flash_scores(q, k, v, q_starts, k_starts, max_q, max_k, causal, reach):
    """Yield a run of queries, the keys of their sequences, and their scores `[kv_heads, group, queries, keys]`.

    `reach` is `window_size_left`: how many keys before its own a query sees, or -1 for all.
    """
    require(q.dtype == k.dtype == v.dtype == torch.bfloat16, "FlashAttention only supports fp16 and bf16")
    require(q_starts.dtype == k_starts.dtype == torch.int32, "cu_seqlens must have dtype int32")
    require(q.stride(-1) == k.stride(-1) == v.stride(-1) == 1, "Input tensor must have contiguous last dimension")
    require(k.shape == v.shape and q.shape[2] == k.shape[2], "q, k and v must have one head size")
    require(q.shape[2] % 8 == 0 and q.shape[2] <= 256, "head_size must be a multiple of 8, and at most 256")
    require(q.shape[1] % k.shape[1] == 0, "Number of heads in key/value must divide number of heads in query")
    require(len(q_starts) == len(k_starts) > 1, "batch size must be positive")
    require((q_starts[-1], k_starts[-1]) == (len(q), len(k)), "cu_seqlens must end at the number of tokens")
    require(q_starts.diff().max() <= max_q and k_starts.diff().max() <= max_k, "a sequence is longer than max_seqlen")
    sequence = torch.repeat_interleave(q_starts.diff())  # of each query
    first_key, key_end = k_starts[sequence], k_starts[sequence + 1]
    if causal:  # the mask aligns a sequence's last query with its last key
        key_end = key_end - (q_starts[sequence + 1] - 1 - torch.arange(len(q)))
    if reach >= 0:
        require(causal, "The twin of flash attention has a window only under a causal mask")
        first_key = first_key.maximum(key_end - 1 - reach)
    for start in range(0, len(q), _QUERIES_AT_ONCE):
        queries = slice(start, start + _QUERIES_AT_ONCE)
        keys = slice(int(first_key[queries].min()), int(key_end[queries].max()))
        places = torch.arange(keys.start, keys.stop)
        hidden = (places < first_key[queries, None]) | (places >= key_end[queries, None])
        scores = _by_kv_head(q[queries], k) @ _by_kv_head(k[keys], k).mT / math.sqrt(q.shape[2])
        yield queries, keys, scores.masked_fill_(hidden, -math.inf)


def _by_kv_head(heads, k):
    """From `[tokens, heads, d]` to `[kv_heads, group, tokens, d]` in fp32."""
    return heads.float().unflatten(1, (k.shape[1], -1)).permute(1, 2, 0, 3)


def _by_token(heads):
    return heads.flatten(0, 1).transpose(0, 1)


@twin(f"({_FLASH_ARGUMENTS}) -> (Tensor, Tensor)")
def flash_forward(q, k, v, *sequences):
    out, lse = q.new_empty(q.shape), torch.empty(q.shape[1], len(q))
    for queries, keys, scores in _flash_scores(q, k, v, *sequences):
        out[queries] = _by_token(scores.softmax(3) @ _by_kv_head(v[keys], k))
        lse[:, queries] = scores.logsumexp(3).flatten(0, 1)
    return out, lse


@twin(f"(Tensor grad, Tensor out, Tensor lse, {_FLASH_ARGUMENTS}) -> (Tensor, Tensor, Tensor)")
def flash_backward(grad, out, lse, q, k, v, *sequences):
    """Like the real kernel, this takes the softmax's normaliser from `lse` and its correction term from `out`."""
    require(lse.is_contiguous() and lse.shape == (q.shape[1], len(q)), "softmax_lse must be contiguous [heads, tokens]")
    require(lse.dtype == torch.float32 and grad.dtype == out.dtype == q.dtype, "dout and out must have q's dtype")
    dq, dk, dv = torch.zeros(q.shape), torch.zeros(k.shape), torch.zeros(v.shape)
    for queries, keys, scores in _flash_scores(q, k, v, *sequences):
        probs = (scores - lse[:, queries].unflatten(0, (k.shape[1], -1))[..., None]).exp()
        grad_out = _by_kv_head(grad[queries], k)
        correction = (grad_out * _by_kv_head(out[queries], k)).sum(3, keepdim=True)
        grad_scores = probs * (grad_out @ _by_kv_head(v[keys], k).mT - correction) / math.sqrt(q.shape[2])
        dq[queries] = _by_token(grad_scores @ _by_kv_head(k[keys], k))
        dk[keys] += (grad_scores.mT @ _by_kv_head(q[queries], k)).sum(1).transpose(0, 1)
        dv[keys] += (probs.mT @ grad_out).sum(1).transpose(0, 1)
    return dq.to(q.dtype), dk.to(q.dtype), dv.to(q.dtype)


def _reach_of(dropout, options):
    """Return a call's `window_size_left`, and refuse the options that the twin lacks."""
    given = {name: value for name, value in options.items() if value is not None}
    reach = given.pop("window_size_left", -1)
    if dropout or not given.items() <= {("window_size_right", -1), ("window_size_right", 0)}:
        raise NotImplementedError(f"The twin of flash attention has no dropout, and none of {given}")
    return reach


def _flash_attention_forward(q, k, v, q_starts, k_starts, max_q, max_k, dropout, causal, debug_mask, **options):
    out, lse = flash_forward(q, k, v, q_starts, k_starts, max_q, max_k, causal, _reach_of(dropout, options))
    return out, lse, q.new_empty(2, dtype=torch.uint64), q.new_empty((), dtype=torch.uint64), q.new_empty(0)


def _flash_attention_backward(
    grad, q, k, v, out, lse, q_starts, k_starts, max_q, max_k, dropout, causal, rng_state, unused, **options
):
    return flash_backward(
        grad, out, lse, q, k, v, q_starts, k_starts, max_q, max_k, causal, _reach_of(dropout, options)
    )


# The grouped product


@twin("(Tensor left, Tensor right, Tensor ends) -> Tensor")
def grouped_mm(left, right, ends):
    """Rows past the last group are undefined. So, as on Blackwell, is the product of a group that has no rows."""
    require(left.dtype == right.dtype == torch.bfloat16, "Expected BFloat16 matrices")
    require(ends.dtype == torch.int32, "Offsets have to be int32")
    for matrix in (left, right):
        require(matrix.data_ptr() % 16 == 0, "expected data_ptr to be aligned to 16 bytes")
        short, long = sorted(matrix.stride()[-2:])
        require(short == 1 and long % 8 == 0, "strides should be multiple of 16 bytes")
    groups = [slice(*bounds) for bounds in pairwise([0, *ends.tolist()])]
    if right.dim() == 3:
        products = left.new_full((len(left), right.shape[2]), math.nan)
        for group, matrix in zip(groups, right, strict=True):
            products[group] = left[group] @ matrix
        return products
    products = left.new_full((len(groups), len(left), right.shape[1]), math.nan)  # the gradient of the weights
    for group, product in zip(groups, products, strict=True):
        if group.stop > group.start:
            product.copy_(left[:, group] @ right[group])
    return products


# RMSNorm, which on CUDA is one kernel that keeps only its input and a number for each row


@twin("(Tensor x, Tensor weight, float eps) -> (Tensor, Tensor)")
def rms_norm(x, weight, eps):
    scale = (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    return (x.float() * scale * weight.float()).to(x.dtype).contiguous(), scale


@twin("(Tensor grad, Tensor x, Tensor scale, Tensor weight) -> (Tensor, Tensor)")
def rms_norm_backward(grad, x, scale, weight):
    normed, grad_normed = x.float() * scale, grad.float() * weight.float()
    grad_x = (grad_normed - normed * (grad_normed * normed).mean(-1, keepdim=True)) * scale
    return grad_x.to(x.dtype).contiguous(), (grad.float() * normed).sum_to_size(weight.shape).to(weight.dtype)


# Triton kernels. The real ones run under Triton's interpreter in other tests, which is too slow for a whole run.


@twin(
    "(Tensor query, Tensor keys, Tensor values, Tensor prefilled, Tensor fed, Tensor table, Tensor(a!) mixed, "
    "Tensor(b!) log_masses, float softcap) -> ()"
)
def paged_attention(query, keys, values, prefilled, fed, table, mixed, log_masses, softcap):
    """The twin of `paged_attention_kernel` in rollout/. All the keys count as the first split's."""
    require(all(tensor.is_contiguous() for tensor in (query, prefilled, fed, table[0], mixed)), "wrong strides")
    page = keys.shape[2]
    own_start = (prefilled[:, None] + page - 1) // page * page
    pages = int((own_start[:, 0] + fed).max()) // page + 1
    require(pages <= table.shape[1], "CUDA error: an illegal memory access, past the end of the block table")
    places = torch.arange(pages * page)
    seen = (places < prefilled[:, None]) | ((places >= own_start) & (places <= own_start + fed[:, None]))
    keys, values = (cached[:, table[:, :pages]].flatten(2, 3).float() for cached in (keys, values))
    grouped = query.float().unflatten(1, (len(keys), -1)).transpose(0, 1)
    scores = grouped @ keys.mT / math.sqrt(query.shape[2])
    scores = (softcap * (scores / softcap).tanh() if softcap else scores).masked_fill(~seen[:, None], -math.inf)
    mixed.zero_()
    mixed[0] = (scores.softmax(3) @ values[..., : mixed.shape[3]]).transpose(0, 1).flatten(1, 2)
    log_masses.fill_(-1e30)
    log_masses[0] = scores.logsumexp(3).transpose(0, 1).flatten(1, 2)


TRITON_TWINS = {
    "paged_attention_kernel": lambda *arguments, **constants: paged_attention(*arguments[:8], constants["SOFTCAP"])
}


def install():
    _aten.impl("_flash_attention_forward", _flash_attention_forward, "CUDA")
    _aten.impl("_flash_attention_backward", _flash_attention_backward, "CUDA")
    _aten.impl("_grouped_mm", grouped_mm, "CUDA")
    _aten.impl("_fused_rms_norm", lambda x, shape, weight, eps: rms_norm(x, weight, eps), "CUDA")
    _aten.impl(
        "_fused_rms_norm_backward",
        lambda grad, x, shape, scale, weight, wanted: rms_norm_backward(grad, x, scale, weight),
        "CUDA",
    )
    triton.JITFunction.__getitem__ = lambda kernel, grid: TRITON_TWINS[kernel.__name__]
