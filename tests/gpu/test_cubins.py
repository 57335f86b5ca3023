"""Every kernel of the product compiles for an H100 (sm_90), at the sizes of real models, and fits on one."""

import pytest
import torch
from megatron.core.fusions.fused_bias_swiglu import bias_swiglu_impl

from megarlhf.models.kinds import norm
from megarlhf.models.layers import flash_attention, lm_head, rotary
from megarlhf.models.layers.activations import ClampedSwiGLU, activate, geglu, swiglu
from megarlhf.models.layers.attention_options import AttentionOptions
from megarlhf.rollout import paged_attention, sampling
from megarlhf.rollout.scheduler import BLOCK_SIZE
from tests.support import gpu
from tests.support.product_kernels import FUSED, TRITON, find_kernels, kernel_name

pytestmark = [*gpu.MARKS, gpu.only_simulated("on a real GPU, the other tests compile these kernels and run them")]

# Qwen2-7B's sizes. The head has more rows than the tokenizer has tokens.
HEADS, KV_HEADS, HEAD_DIM, FFN = 28, 4, 128, 18944
VOCAB, HEAD_ROWS = 151646, 152064
EXPERT_FFN = 768  # Qwen3-30B-A3B's
H100_SHARED_BYTES = 227 * 1024  # the most that a block can have


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="cuda")


def activations(*shape):
    return empty(*shape, dtype=torch.bfloat16)


def backward(output):
    output.backward(torch.empty_like(output))


def call_rotate(tokens):
    query = activations(tokens, HEADS, HEAD_DIM).requires_grad_()
    backward(rotary.rotate(query, empty(tokens, 1, HEAD_DIM), empty(tokens, 1, HEAD_DIM)))
    backward(rotary.rotate(query, empty(tokens, 1, HEAD_DIM // 4), empty(tokens, 1, HEAD_DIM // 4)))  # partial rotary


def call_merge_attention(tokens):
    outputs = activations(tokens, HEADS, HEAD_DIM), activations(tokens, HEADS, HEAD_DIM)
    flash_attention.merge_attention(outputs[0], empty(HEADS, tokens), outputs[1], empty(HEADS, tokens))
    flash_attention.merge_attention(outputs[0], empty(HEADS, tokens), activations(), empty(HEADS, 1))  # with sinks


def call_activate(tokens):
    for activation in (swiglu, ClampedSwiGLU(1.702, 7.0)):
        gate_up = activations(tokens, 2 * EXPERT_FFN).requires_grad_()
        backward(activate(activation, gate_up, empty(tokens).requires_grad_()))
    backward(activate(geglu, activations(tokens, 1, 2 * FFN).requires_grad_()))


def call_swiglu(tokens):
    backward(bias_swiglu_impl(activations(tokens, 1, 2 * FFN).requires_grad_(), None))


def call_statistics(tokens):
    products, targets = activations(tokens, HEAD_ROWS)[:, :VOCAB], empty(tokens, 1, dtype=torch.long)
    lm_head._softmax_statistics(products, targets, temperature=0.7, entropy=True)
    lm_head._softmax_statistics(products, targets, temperature=1.0, entropy=False)
    lm_head._softmax_statistics(products, targets, temperature=0.7, entropy=True, softcap=30.0)


def call_gradient(tokens):
    log_total, by_log_prob, mine, entropies, by_entropy = (empty(tokens, 1) for _ in range(5))
    products, targets = activations(tokens, HEAD_ROWS), empty(tokens, 1, dtype=torch.long)
    lm_head._logits_gradient(products, 0.7, log_total, targets, by_log_prob, mine, entropy=(entropies, by_entropy))
    lm_head._logits_gradient(products, 1.0, log_total, targets, by_log_prob, mine, entropy=None)
    lm_head._logits_gradient(products, 0.7, log_total, targets, by_log_prob, mine, (entropies, by_entropy), 30.0)


def call_perturb(tokens):
    sampling._perturb(empty(tokens, VOCAB), empty(tokens, dtype=torch.long), empty(VOCAB, dtype=torch.long))


def call_log_masses(tokens):
    sampling._log_masses(empty(tokens, VOCAB), empty(tokens))


# Each calls its function as the product does, and takes the backward pass where the product takes it.
FUSED_CALLS = {
    kernel_name(rotary.rotate): call_rotate,
    kernel_name(flash_attention.merge_attention): call_merge_attention,
    kernel_name(activate): call_activate,
    kernel_name(lm_head._softmax_statistics): call_statistics,
    kernel_name(lm_head._logits_gradient): call_gradient,
    kernel_name(sampling._perturb): call_perturb,
    kernel_name(sampling._log_masses): call_log_masses,
}
FUSED_ON_CPUS_ONLY = {kernel_name(norm._cpu_rms_norm)}  # a GPU has a kernel of PyTorch's for it
MEGATRON_CALLS = {kernel_name(bias_swiglu_impl): call_swiglu}  # `kernels.compile` switches it on

# A rank's query heads, its KV heads, the width of a key, and how many of a latent's columns only keys have.
PAGED_SHAPES = {
    "Qwen2.5-0.5B": (14, 2, 64, 0),
    "Qwen2-7B": (28, 4, 128, 0),
    "Qwen3-30B-A3B at tp=4": (8, 1, 128, 0),
    "DeepSeek-V3": (128, 1, 576, 64),
    "Kimi-K2 at tp=8": (8, 1, 576, 64),
    "Qwen3.5-9B": (16, 4, 256, 0),
}
# A layer's query heads, its KV heads, their width, its window, and its soft cap.
RING_SHAPES = {
    "gpt-oss": (64, 8, 64, 128, None),
    "Gemma-2-9B": (16, 8, 256, 4096, 50.0),
    "a window that is no power of two": (32, 8, 128, 2047, 50.0),
}


@pytest.fixture
def cubins():
    from tests.simulated_gpu.cubins import compiling_for_h100  # it imports only on the simulated device

    with compiling_for_h100() as compiled:
        yield compiled


def assert_fit_an_h100(cubins):
    assert cubins, "nothing was compiled"
    for cubin in cubins:
        assert cubin.architecture == "sm_90", cubin.name
        assert cubin.shared_bytes <= H100_SHARED_BYTES, f"{cubin.name} needs too much shared memory"
        assert cubin.stack_bytes == 0, f"{cubin.name} spills registers"


def test_no_kernel_is_left_out():
    assert find_kernels(FUSED) == FUSED_CALLS.keys() | FUSED_ON_CPUS_ONLY
    assert find_kernels(TRITON) == {kernel_name(paged_attention.paged_attention_kernel)}


@pytest.mark.parametrize("name", FUSED_CALLS | MEGATRON_CALLS)
def test_a_fused_function_compiles(cubins, name):
    """Its first call is compiled for that call's sizes, and its second for any number of tokens."""
    for tokens in (256, 200):
        cubins.clear()
        (FUSED_CALLS | MEGATRON_CALLS)[name](tokens)
        assert_fit_an_h100(cubins)


@pytest.mark.parametrize(
    ("model", "dtype"),
    [*((model, "bfloat16") for model in PAGED_SHAPES), ("Qwen2-7B", "float32"), ("DeepSeek-V3", "float32")],
)
def test_the_paged_kernel_compiles(cubins, model, dtype):
    """A small batch has its keys split and its outputs in fp32, so it takes another kernel than a large one."""
    query_heads, kv_heads, width, keys_only = PAGED_SHAPES[model]
    store = empty(1 if keys_only else 2, kv_heads, 9, BLOCK_SIZE, width, dtype=getattr(torch, dtype))
    for rows in (16, 512):
        query = empty(rows, query_heads, width, dtype=store.dtype)
        prefilled, fed, table = (empty(*shape, dtype=torch.long) for shape in ([rows], [rows], [rows, 65]))
        paged_attention.paged_attention(query, store, prefilled, fed, table, keys_only)
    assert_fit_an_h100(cubins)


@pytest.mark.parametrize("model", RING_SHAPES)
def test_the_paged_kernel_compiles_for_a_ring(cubins, model):
    query_heads, kv_heads, width, window, softcap = RING_SHAPES[model]
    store = activations(2, kv_heads, 2, window, width)
    for rows in (16, 512):
        prefilled, fed, table = (empty(*shape, dtype=torch.long) for shape in ([rows], [rows], [rows, 1]))
        query, options = activations(rows, query_heads, width), AttentionOptions(window, softcap)
        paged_attention.paged_attention(query, store, prefilled, fed, table, options=options)
    assert_fit_an_h100(cubins)


def test_a_kernel_that_spills_is_found(cubins):
    """One warp has too few registers for a latent's 512 columns."""
    query, store, indices = activations(1, 16, 576), activations(1, 1, 1, BLOCK_SIZE, 576), empty(1, dtype=torch.long)
    tensors = query, store, store, indices, indices, indices, query, empty(16)
    paged_attention.paged_attention_kernel[1, 1, 1](
        *tensors, 0, 0, **paged_attention.kernel_constants(query, store, 64), num_warps=1
    )
    with pytest.raises(AssertionError, match="paged_attention_kernel spills registers"):
        assert_fit_an_h100(cubins)
