"""`kernels.NAME=true` is refused exactly where null would fall back: by machine, dtype, architecture and layout.

The GPUs here are only described to `kernels.py`, and nothing runs on them.
"""

import re
from dataclasses import asdict, dataclass, field, replace
from types import SimpleNamespace

import pytest
import torch
from packaging.version import Version

from megarlhf import Layout, UserError
from megarlhf.config.sections.kernels import KernelConfig
from megarlhf.models import kernels
from megarlhf.models.architecture import Architecture, Layer
from megarlhf.models.kinds.attention import Attention
from megarlhf.models.kinds.delta_net import GatedDeltaNet
from megarlhf.models.kinds.experts import Experts
from megarlhf.models.kinds.latent_attention import LatentAttention
from megarlhf.models.kinds.mlp import MLP
from megarlhf.models.kinds.norm import RMSNorm
from megarlhf.models.layers.rotary import Rope
from tests.support import cases
from tests.support.delta_net import make_kind

NORM = RMSNorm(eps=1e-6)
ROPE = Rope(frequencies=(1.0, 0.1))
ATTENTION = Attention(num_heads=4, num_kv_heads=2, head_dim=16, rope=ROPE)
DENSE_LAYER = Layer.pre_norm(ATTENTION, MLP(ffn_hidden_size=128), NORM)


def model_with(**kinds):
    """Return a model of two layers, the second of which has these kinds."""
    layers = DENSE_LAYER, replace(DENSE_LAYER, **kinds)
    return Architecture(layers=layers, final_norm=NORM, hidden_size=64, embedding_rows=100, tie_embeddings=False)


def with_attention(**fields):
    return model_with(self_attention=replace(ATTENTION, **fields))


DENSE = model_with()
MOE = model_with(mlp=Experts(num_experts=4, top_k=2, ffn_hidden_size=32))
UNALIGNED_MOE = model_with(mlp=Experts(num_experts=4, top_k=2, ffn_hidden_size=30))
LATENT_SIZES = {"kv_lora_rank": 16, "q_lora_rank": None, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 16}
MLA = model_with(
    self_attention=LatentAttention(num_heads=4, rope=ROPE, rope_interleave=True, softmax_scale=0.25, **LATENT_SIZES)
)
DELTA_NET = model_with(self_attention=make_kind(key_dim=256, value_dim=512))


@dataclass(frozen=True)
class Setup:
    """A machine and an actor. The defaults are a Hopper node with everything installed."""

    device: str = "cuda"
    capability: tuple[int, int] = (9, 0)
    has_triton: bool = True
    has_compiler: bool = True
    has_te: bool = True
    fla_version: str | None = "0.6.2"
    has_onednn: bool = True
    has_bf16: bool = True
    tf32_override: str = "1"
    dtype: torch.dtype = torch.bfloat16
    model: Architecture = DENSE
    layout: Layout = field(default_factory=Layout)
    num_ranks: int = 2
    grouped_experts: bool | None = None

    def install(self, monkeypatch):
        monkeypatch.setattr(kernels, "world", lambda: SimpleNamespace(device=torch.device(self.device)))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: self.capability)
        monkeypatch.setattr(kernels, "find_spec", lambda name: self.has_triton)
        monkeypatch.setattr(kernels, "shutil", SimpleNamespace(which=lambda name: self.has_compiler))
        monkeypatch.setattr(kernels, "_has_transformer_engine", lambda: self.has_te)
        fla_version = self.fla_version and Version(self.fla_version)
        monkeypatch.setattr(kernels, "_flash_linear_attention_version", lambda: fla_version)
        monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: self.has_onednn)
        monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: self.has_bf16)
        monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", self.tf32_override)

    def require(self, name):
        settings = KernelConfig(**{"grouped_experts": self.grouped_experts, name: True})
        kernels.check_required_kernels(settings, self.dtype, self.model, self.layout, self.num_ranks)

    def runs(self, name, setting=None):
        """Return the answer that the code which has this path gets."""
        dtype = self.dtype
        moe = self.model.moe
        mixer = self.model.layers[1].self_attention
        with kernels.using_kernels(
            kernels.choose_kernels(KernelConfig(**{"grouped_experts": self.grouped_experts, name: setting}))
        ):
            chosen = kernels.kernels()
            answers = {
                "flash_attention": kernels.uses_flash_attention(dtype, self.model),
                "paged_attention": kernels.is_on("paged_attention", dtype),
                "grouped_experts": moe
                and kernels.uses_grouped_experts(
                    dtype, self.model.hidden_size, self.model.layers[1].mlp.ffn_hidden_size
                ),
                "cuda_graphs": chosen.cuda_graphs and kernels.can_capture_decoding(dtype, self.model),
                "compile": kernels.uses_compile(dtype, self.model),
                "transformer_engine": kernels.uses_transformer_engine(dtype, self.model),
                "overlap_grad_reduce": kernels.uses_overlap_grad_reduce(self.layout, self.num_ranks),
                "onednn": kernels.is_on("onednn", dtype),
                "flash_linear_attention": isinstance(mixer, GatedDeltaNet)
                and kernels.uses_flash_linear_attention(dtype, mixer.key_dim, mixer.value_dim),
            }
        return bool(answers[name])


CPU = Setup(device="cpu", dtype=torch.float32)
CPU_BF16 = Setup(device="cpu")
TURING = Setup(capability=(7, 5))
FP32 = Setup(dtype=torch.float32)

RUNS = [
    ("flash_attention", Setup()),
    ("flash_attention", Setup(capability=(8, 0), model=with_attention(head_dim=256))),
    ("paged_attention", Setup()),
    ("paged_attention", FP32),
    ("paged_attention", CPU),
    ("grouped_experts", Setup(capability=(8, 0), model=MOE)),
    ("cuda_graphs", replace(TURING, dtype=torch.float32)),
    ("cuda_graphs", Setup(model=MOE)),
    ("cuda_graphs", Setup(capability=(10, 0), model=MOE)),
    ("compile", replace(TURING, dtype=torch.float32)),
    ("compile", replace(CPU_BF16, model=replace(DENSE, hidden_size=256))),
    ("transformer_engine", Setup()),
    ("transformer_engine", replace(FP32, tf32_override="0")),
    ("transformer_engine", Setup(model=with_attention(qkv_bias=True))),
    ("transformer_engine", Setup(model=with_attention(output_bias=True, window=8, sinks=True))),
    ("overlap_grad_reduce", FP32),
    ("overlap_grad_reduce", Setup(layout=Layout(cp=2))),
    ("onednn", CPU),
    ("onednn", CPU_BF16),
    ("flash_linear_attention", Setup(model=DELTA_NET)),
    ("flash_linear_attention", Setup(model=DELTA_NET, capability=(8, 0), fla_version="0.10.0")),
    ("flash_attention", Setup(model=DELTA_NET)),
    ("cuda_graphs", Setup(model=DELTA_NET, fla_version=None)),
]
REFUSED = [  # the path, where it cannot run, and the message from "needs" on
    ("flash_attention", CPU_BF16, "a GPU. Leave it out."),
    ("flash_attention", TURING, "an Ampere GPU"),
    ("flash_attention", FP32, "bfloat16. Set model.dtype=bfloat16, or leave kernels.flash_attention out."),
    ("flash_attention", Setup(model=with_attention(head_dim=20)), "a head size that is a multiple of 8"),
    ("flash_attention", Setup(model=with_attention(head_dim=264)), "a head size that is a multiple of 8 and at most"),
    ("flash_attention", Setup(model=with_attention(softcap=50.0)), "a model without a soft cap"),
    ("paged_attention", TURING, "an Ampere GPU"),
    ("paged_attention", Setup(has_triton=False), "Triton"),
    ("paged_attention", Setup(has_compiler=False), "Triton, and a C compiler"),
    ("paged_attention", CPU_BF16, "float32 on CPU ranks. Set model.dtype=float32"),
    ("grouped_experts", replace(CPU_BF16, model=MOE), "a GPU"),
    ("grouped_experts", replace(TURING, model=MOE), "an Ampere GPU"),
    ("grouped_experts", replace(FP32, model=MOE), "bfloat16. Set model.dtype=bfloat16"),
    ("grouped_experts", Setup(), "an MoE model"),
    ("grouped_experts", Setup(model=UNALIGNED_MOE), "experts whose sizes are multiples of 8"),
    ("cuda_graphs", CPU, "a GPU"),
    ("cuda_graphs", replace(FP32, model=MOE), "kernels.grouped_experts for an MoE model"),
    ("cuda_graphs", Setup(model=UNALIGNED_MOE), "kernels.grouped_experts for an MoE model"),
    ("cuda_graphs", Setup(model=MOE, grouped_experts=False), "kernels.grouped_experts for an MoE model"),
    ("cuda_graphs", Setup(capability=(8, 0), model=MOE), "a Hopper or Blackwell GPU"),
    ("compile", replace(CPU_BF16, has_compiler=False), "a GPU, or a C++ compiler"),
    ("compile", CPU, "bfloat16 on CPU ranks. Set model.dtype=bfloat16"),
    ("compile", CPU_BF16, "a hidden size of 256 or more on CPU ranks"),
    ("compile", Setup(has_triton=False), "Triton"),
    ("compile", Setup(has_compiler=False), "Triton, and a C compiler"),
    ("transformer_engine", CPU_BF16, "a GPU"),
    ("transformer_engine", Setup(has_te=False), "the extra `te`. Install it"),
    ("transformer_engine", FP32, "bfloat16, since it rounds float32 to TF32. Set model.dtype=bfloat16 or NVIDIA_TF32"),
    ("transformer_engine", Setup(model=MOE), "a model of plain attention and dense MLPs, and this one has Experts"),
    ("transformer_engine", Setup(model=MLA), "a model of plain attention and dense MLPs, and this one has LatentAtt"),
    ("transformer_engine", Setup(model=model_with(input_layernorm=None)), "a model with the same norm before"),
    ("transformer_engine", Setup(model=model_with(input_layernorm=RMSNorm(eps=0.1))), "a model with the same norm"),
    (
        "transformer_engine",
        Setup(model=model_with(input_layernorm=replace(NORM, zero_centered=True))),
        "a model whose norms are not zero-centred",
    ),
    ("overlap_grad_reduce", CPU, "a GPU"),
    ("overlap_grad_reduce", Setup(layout=Layout(tp=2)), "several DP or CP ranks"),
    ("overlap_grad_reduce", Setup(layout=Layout(strategy="fsdp2")), "Megatron's distributed optimizer. Set actor.st"),
    ("onednn", FP32, "CPU ranks with oneDNN"),
    ("onednn", replace(CPU, has_onednn=False), "CPU ranks with oneDNN"),
    (
        "onednn",
        replace(CPU_BF16, has_bf16=False),
        "float32 on this processor. Set model.dtype=float32, or leave kernels.onednn out.",
    ),
    ("flash_linear_attention", replace(CPU_BF16, model=DELTA_NET), "a GPU"),
    ("flash_linear_attention", replace(TURING, model=DELTA_NET), "an Ampere GPU"),
    ("flash_linear_attention", Setup(model=DELTA_NET, has_compiler=False), "Triton, and a C compiler"),
    ("flash_linear_attention", Setup(model=DELTA_NET, fla_version=None), "the extra `fla`"),
    ("flash_linear_attention", Setup(model=DELTA_NET, fla_version="0.5.2"), "the extra `fla`, which is fla-core 0.6.2"),
    ("flash_linear_attention", replace(FP32, model=DELTA_NET), "bfloat16, since it rounds float32 to TF32"),
    ("flash_linear_attention", Setup(), "a model with gated delta nets"),
    *(
        ("flash_linear_attention", Setup(model=model_with(self_attention=make_kind(*sizes))), "heads of even sizes")
        for sizes in [(258, 4), (7, 4), (6, 5)]
    ),
    ("transformer_engine", Setup(model=DELTA_NET), "a model of plain attention and dense MLPs, and this one has Gated"),
]


def test_every_path_has_cases_of_both_kinds():
    assert {case[0] for case in RUNS} == {case[0] for case in REFUSED} == asdict(KernelConfig()).keys()


@pytest.mark.parametrize(("name", "setup"), RUNS)
def test_a_path_that_can_run_does_unless_it_is_false(monkeypatch, name, setup):
    setup.install(monkeypatch)
    setup.require(name)
    assert setup.runs(name) and setup.runs(name, True) and not setup.runs(name, False)


@pytest.mark.parametrize(("name", "setup", "need"), REFUSED)
def test_a_path_that_cannot_run_falls_back_if_null_and_is_refused_if_true(monkeypatch, name, setup, need):
    setup.install(monkeypatch)
    assert not setup.runs(name)
    with pytest.raises(UserError, match=re.escape(f"kernels.{name}=true needs {need}")):
        setup.require(name)


@pytest.mark.parametrize("setting", [None, False])
def test_null_and_false_are_never_refused(monkeypatch, setting):
    settings = KernelConfig(**dict.fromkeys(asdict(KernelConfig()), setting))
    for _, setup, _ in REFUSED:
        setup.install(monkeypatch)
        kernels.check_required_kernels(settings, setup.dtype, setup.model, setup.layout, setup.num_ranks)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["kernels.cuda_graphs=true"], "kernels.cuda_graphs=true needs a GPU"),
        (["kernels.compile=true"], "kernels.compile=true needs "),
        (["kernels.paged_attention=true", "model.dtype=bfloat16"], "kernels.paged_attention=true needs float32"),
    ],
)
def test_a_run_is_refused_before_its_first_step(zoo, tmp_path, overrides, message):
    with pytest.raises(UserError, match=re.escape(message)):
        cases.run([*cases.ppo_settings(zoo, tmp_path), *overrides])
    assert not (tmp_path / "metrics.jsonl").exists()
