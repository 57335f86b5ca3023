"""`kernels.*`: switches of the fast paths."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from megarlhf.config.sections.base import Section, Unused, setting

if TYPE_CHECKING:
    from megarlhf.config.schema import Config


@dataclass
class KernelConfig(Section):
    """One switch for each fast path. Null turns a path on wherever it can run."""

    flash_attention: bool | None = setting(None, "One flash-attention call for a packed micro-batch, in bfloat16.")
    paged_attention: bool | None = setting(None, "Decode from the paged KV cache in place; on a GPU, with Triton.")
    grouped_experts: bool | None = setting(None, "One grouped GEMM for all of a rank's MoE experts, in bfloat16.")
    cuda_graphs: bool | None = setting(None, "Replay the rollout's decode step as a CUDA graph.")
    compile: bool | None = setting(
        None, "Fuse RoPE, SwiGLU, the LM head's softmax and sampling with `torch.compile`; on CPU, in bfloat16."
    )
    transformer_engine: bool | None = setting(None, "Train and score with Transformer Engine's linear and norm layers.")
    overlap_grad_reduce: bool | None = setting(
        None, "Overlap the gradients' reduction over the dp ranks with backward.", training_only=True
    )
    onednn: bool | None = setting(
        None, "On CPU, multiply matrices with oneDNN where it is faster, and decode from packed weights."
    )
    flash_linear_attention: bool | None = setting(
        None, "Run gated delta nets on the kernels of flash-linear-attention (the extra `fla`), in bfloat16."
    )

    def unused(self, config: "Config", key: str) -> Iterator[Unused]:
        if not config.generates:
            for name in ("paged_attention", "cuda_graphs"):
                yield Unused(f"kernels.{name}", "nothing is generated")
