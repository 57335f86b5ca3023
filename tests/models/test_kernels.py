"""The fast paths against their plain fallbacks, as far as a CPU can check them."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
import torch
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from torch.utils._python_dispatch import TorchDispatchMode

from megarlhf import Layout, build_actor
from megarlhf.commands import doctor
from megarlhf.models import kernels
from megarlhf.models.kernels import compile_function, compiling_on_cpu, using_kernels
from megarlhf.models.layers import activations, linear, rotary
from megarlhf.models.layers.flash_attention import merge_attention
from megarlhf.rollout import decoder, sampling
from megarlhf.rollout.cpu_attention import SparseAttention
from megarlhf.rollout.decode_state import DecodeState
from megarlhf.rollout.engine import HybridEngine
from megarlhf.rollout.sampling import SamplingParams
from megarlhf.weights.weight_map import canonical_name
from tests.support import cases, checks, oracle, paged, specimens
from tests.support.launch import ROOT, torchrun
from tests.support.product_kernels import FUSED, find_kernels, kernel_name

pytestmark = pytest.mark.slow

PROMPTS = [group.prompt for group in oracle.GROUPS] + [[9]]
OTHER_MODELS = [  # the doctor's checks of them
    f"the same with {kinds}"
    for kinds in ("experts and latent attention", "a delta net", "a window and sinks", "a window and soft caps")
]


def generate(actor, settings, running=1024):
    return HybridEngine(actor, 1, 0.1, running, 1000).generate(PROMPTS, settings)


@pytest.mark.parametrize("case", paged.CASES)
def test_the_sparse_products_equal_the_formula(case):
    def attention(query, store, prefilled, num_generated, table, keys_only, options):
        page = store.shape[3]
        slots = (table[:, :, None] * page + torch.arange(page)).flatten(1)
        visible = DecodeState(None, prefilled, num_generated, table, None, None, page).visible()
        attend = SparseAttention(slots, visible, query.shape[1], store.shape[1], store.shape[2] * page)
        pattern = attend._pattern
        torch.sparse_csr_tensor(
            pattern.crow_indices(), pattern.col_indices(), pattern.values(), pattern.shape, check_invariants=True
        )
        attend(query + 1, store, options)  # a layer leaves nothing behind for the next
        return attend(query, store, options)

    paged.check(case, "cpu", torch.float32, 1e-5, attention)


def test_the_paged_kernel_equals_the_formula_under_tritons_interpreter(zoo, tmp_path):
    """Triton reads the variable when it is imported, so this takes a process of its own."""
    (gemma,) = (specimen for specimen in specimens.TEXT_SPECIMENS if specimen.model_type == "gemma2")
    command = [sys.executable, "-m", "tests.support.paged", zoo / "qwen2", zoo / "deepseek", gemma.save(tmp_path)]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.stdout.split() == ["passed"] * (len(paged.CASES) + len(paged.LATENT_CASES) + 3), done.stderr


@pytest.mark.parametrize(("capability", "shared_bytes"), [(80, 163 * 1024), (90, 227 * 1024)])
@pytest.mark.parametrize(
    ("dtype", "heads", "dim", "keys_only"),
    [("bf16", 28, 128, 0), ("bf16", 8, 256, 0), ("fp32", 12, 20, 0), ("bf16", 64, 576, 64)],
)
def test_the_paged_kernel_compiles(capability, shared_bytes, dtype, heads, dim, keys_only):
    import triton
    from triton.backends.compiler import GPUTarget

    from megarlhf.rollout.paged_attention import kernel_constants, paged_attention_kernel

    query = torch.empty(1, heads, dim, dtype={"bf16": torch.bfloat16, "fp32": torch.float32}[dtype])
    sizes = kernel_constants(query, torch.empty(2, 4, 1, 16, dim), keys_only)
    types = [f"*{dtype}"] * 3 + ["*i64"] * 3 + [f"*{dtype}", "*fp32", "i32", "i32"] + ["constexpr"] * len(sizes)
    source = triton.compiler.ASTSource(
        paged_attention_kernel, dict(zip(paged_attention_kernel.arg_names, types, strict=True)), sizes
    )
    kernel = triton.compile(source, target=GPUTarget("cuda", capability, 32))
    assert kernel.asm["cubin"] and f"sm_{capability}" in kernel.asm["ptx"] and kernel.metadata.shared <= shared_bytes
    assert ("mma" in kernel.asm["ptx"]) == (dtype == "bf16")  # tensor cores, but never TF32's rounding


@pytest.mark.parametrize(
    "settings", [SamplingParams(7, 37), SamplingParams(3, 20, top_k=9, top_p=0.5), SamplingParams(1, 18, 0.0)]
)
@pytest.mark.parametrize("rounds", [None, 1])
def test_bursts_through_the_static_buffers_draw_the_same_tokens(zoo, monkeypatch, settings, rounds):
    """With one round of top-p, many draws do not count and are made again."""
    actor = build_actor(zoo / "qwen3")
    with using_kernels(doctor.PLAIN):
        expected = generate(actor, settings)
    monkeypatch.setitem(decoder.BURST, "cpu", 16)
    if rounds:
        monkeypatch.setattr(sampling, "_top_p_rounds", lambda top_p: rounds)
    with using_kernels(replace(doctor.PLAIN, cuda_graphs=True)):
        rollout = generate(actor, settings, running=19)
    assert rollout.groups == expected.groups
    torch.testing.assert_close(rollout.log_probs, expected.log_probs, atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", ["llama", "aligned"])
def test_a_burst_reads_nothing_back_and_repeats_the_same_calls_on_the_same_buffers(zoo, monkeypatch, name):
    """A graph replays a fixed list of calls, so no size or number in them may depend on the batch."""
    calls = []
    steps = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            signature = [a.shape if isinstance(a, torch.Tensor) else a for a in args if not isinstance(a, list)]
            calls.append((str(operator), signature))
            return operator(*args, **kwargs or {})

    def recorded(self, state, keys, exact_top_p):
        with Record():
            return run(self, state, keys, exact_top_p)

    def decode(self, state):
        start = len(calls)
        hidden = plain_decode(self, state)
        steps.append((calls[start:], [tensor.data_ptr() for tensor in state if torch.is_tensor(tensor)]))
        return hidden

    run = decoder.Decoder.run_burst
    plain_decode = decoder.ModelRunner.decode
    monkeypatch.setattr(decoder.Decoder, "run_burst", recorded)
    monkeypatch.setattr(decoder.ModelRunner, "decode", decode)
    monkeypatch.setitem(decoder.BURST, "cpu", 4)
    with using_kernels(replace(doctor.PLAIN, cuda_graphs=True, grouped_experts=True)):
        actor = build_actor(zoo / name, dtype="bfloat16" if name == "aligned" else "float32")
        HybridEngine(actor, 1, 0.1, 5, 1000).generate(
            PROMPTS, SamplingParams(3, 20, top_k=20, top_p=0.9), name == "aligned"
        )
    assert len(steps) > 20 and all(step == steps[0] for step in steps) and len(steps[0][0]) > 100
    assert not [name for name, _ in calls if re.search("scalar_dense|item|nonzero|masked_select|unique|equal", name)]


def test_buckets_hold_their_batch_and_are_few():
    sizes = [decoder.graph_batch_size(batch) for batch in range(1, 1025)]
    assert all(batch <= size <= max(128, 1.5 * batch) for batch, size in enumerate(sizes, 1)) and len(set(sizes)) == 10


def test_each_fused_function_is_one_graph_with_the_same_results(zoo, monkeypatch):
    """Traced as for a GPU, and run without generating code: the suite needs no compiler."""
    traced = set()
    compile = torch.compile

    def trace(function):
        traced.add(kernel_name(function))
        return compile(function, backend="aot_eager", fullgraph=True)

    monkeypatch.setattr(torch, "compile", trace)
    actor = build_actor(zoo / "qwen2")
    settings = SamplingParams(2, 4, 0.7, top_p=0.8)
    expected = generate(actor, settings)
    hidden = torch.randn(9, actor.model.head_weight.shape[1], requires_grad=True)
    generation = HybridEngine(actor, 1, 0.1, 99, 99)

    def head_and_rotary():
        outputs = actor.head(0.7, entropy=True)(hidden, torch.arange(9))
        rotated = rotary.rotate(hidden[:, None, :8], *torch.linspace(-1, 1, 16).view(2, 8))
        return outputs, rotated, torch.autograd.grad(outputs.sin().sum() + rotated.sin().sum(), hidden)

    plain = head_and_rotary()
    monkeypatch.setattr(type(actor.model), "compiles", True)
    with using_kernels(replace(doctor.PLAIN, compile=True)), compiling_on_cpu(True):
        torch.testing.assert_close(head_and_rotary(), plain)
        assert generation.generate(PROMPTS, settings).groups == expected.groups
        gate_up, weights = torch.randn(5, 8), torch.rand(5)
        activated = gate_up[:, :4] * gate_up[:, :4].sigmoid() * gate_up[:, 4:] * weights[:, None]
        torch.testing.assert_close(activations.activate(activations.swiglu, gate_up, weights), activated)
        scores, values = torch.randn(3, 5, 7), torch.randn(3, 7, 4)  # 3 heads, 5 queries and 7 keys

        def attention(keys):
            return (scores[..., keys].softmax(2) @ values[:, keys]).transpose(0, 1), scores[..., keys].logsumexp(2)

        merged = merge_attention(*attention(slice(0, 2)), *attention(slice(2, 7)))
        torch.testing.assert_close(merged, attention(slice(0, 7)))
    assert traced == find_kernels(FUSED)


def test_the_raised_recompile_limit_holds_in_another_thread_as_cudas_backward_is(monkeypatch):
    graphs = []
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", partial(compile, backend=lambda graph, _: graphs.append(graph) or graph))
    shift = compile_function(lambda values, name: values + len(name))
    with ThreadPoolExecutor(1) as thread:
        shift(torch.ones(2), "")
        for length in range(1, 12):  # each is a version of its own, and Dynamo's default allows 8
            thread.submit(shift, torch.ones(2), "x" * length).result()
    assert len(graphs) == 12


def test_the_weight_map_knows_transformer_engines_names(zoo):
    """Megatron's table, by which its checkpoints move between its two kinds of layer."""
    renames = get_gpt_layer_local_spec().submodules.sharded_state_dict_keys_map
    names = build_actor(zoo / "qwen3").model.shapes
    te_names = list(names)
    for local_name, te_name in renames.items():
        te_names = [name.replace(f".{local_name}", f".{te_name}") for name in te_names]
    assert [canonical_name(name) for name in te_names] == list(names) and len(set(te_names) - set(names)) == 2 * 7


def test_the_doctor_passes_two_ranks():
    status, output = torchrun(2, ROOT / "megarlhf/__main__.py", "doctor")
    assert (
        status == 0 and f"torch {torch.__version__}" in output and "kernels.cuda_graphs: off; it needs a GPU" in output
    )
    assert re.findall(r"^ok +(.*?):", output, re.M)[-9:] == [
        "all that are on",
        *OTHER_MODELS,
        *(f"the same at {name}" for name in ("tp=2 pp=1", "tp=1 pp=2", "ep=2", "cp=2 with fsdp2")),
    ]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_doctor_finds_a_path_that_is_a_little_wrong(monkeypatch, capsys, dtype):
    def forgetful(self, state):  # it does not see a response's newest token
        return self._gathered_attention(state._replace(num_generated=(state.num_generated - 1).clamp(min=0)))

    monkeypatch.setattr(decoder.ModelRunner, "_paged_attention", forgetful)
    monkeypatch.setattr(kernels, "_unmet_by_dtype", lambda name, dtype: None)  # on CPU, bf16 would not take that path
    with using_kernels(replace(doctor.PLAIN, paged_attention=True, cuda_graphs=True)):
        assert not doctor.doctor(dtype)
    failed = re.findall(r"^FAILED (.*?): log-probs differ", capsys.readouterr().out, re.M)
    assert failed == ["paged_attention", "all that are on", *OTHER_MODELS]


def test_prompts_that_begin_alike_learn_as_in_transformers(zoo):
    groups = [replace(group, prompt=[1, 20, 21, 22, *group.prompt]) for group in oracle.GROUPS]
    result = cases.learn(zoo / "qwen2", Layout(), groups, max_tokens=999)
    checks.assert_learned_alike([result], checks.learned_by_transformers.__wrapped__(zoo / "qwen2", groups))


@pytest.mark.parametrize("mkl_skips_avx512", [False, True])
def test_onednn_learns_and_samples_as_the_plain_products_do(zoo, monkeypatch, mkl_skips_avx512):
    actor = build_actor(zoo / "qwen2")
    settings = SamplingParams(3, 30)
    with using_kernels(doctor.PLAIN):
        expected = generate(actor, settings)
    monkeypatch.setattr(linear, "_MIN_ONEDNN_ELEMENTS", 1)
    monkeypatch.setattr(linear, "_mkl_skips_avx512", lambda: mkl_skips_avx512)
    with torch.profiler.profile() as profile:
        rollout = generate(actor, settings)
    assert rollout.groups == expected.groups and "mkldnn::_linear_pointwise" in {e.name for e in profile.events()}
    assert not any(hasattr(weight, "packed") for weight in actor.model.weights.values())
    torch.testing.assert_close(rollout.log_probs, expected.log_probs, atol=1e-5, rtol=0)
    result = cases.learn(zoo / "qwen2", Layout(), oracle.GROUPS[:3])
    checks.assert_learned_alike([result], checks.learned_by_transformers(zoo / "qwen2", 3))
