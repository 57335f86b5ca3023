"""RMS norms: Llama's, Gemma's with its weight around zero, and OLMo's over all heads at once."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megarlhf.models.kernels import Unmet, fused
from megarlhf.models.kinds.kind import ActivationBytes, LayerKind, PassSizes
from megarlhf.models.layers.module_builder import ModuleBuilder
from megarlhf.parallel import tensor_parallel
from megarlhf.weights.param_spec import ParamSpec
from megarlhf.weights.spec_builder import SpecBuilder


@dataclass(frozen=True, kw_only=True)
class RMSNorm(LayerKind):
    """An RMS norm of the hidden states. Other kinds also use it within themselves, at a `size` of their own."""

    name: str = "norm"
    eps: float
    zero_centered: bool = False  # it multiplies by one plus its weight, as in Gemma and Qwen3.5

    def param_specs(self, specs: SpecBuilder, size: int | None = None) -> Iterator[ParamSpec]:
        spec = specs.replicated("weight", "weight", (size or specs.hidden_size,))
        yield replace(spec, initial_value=0.0 if self.zero_centered else 1.0)

    def build(self, modules: ModuleBuilder, size: int | None = None) -> nn.Module:
        return RMSNormModule(self, size or modules.hidden_size)

    def build_for_heads(self, modules: ModuleBuilder, head_dim: int) -> nn.Module:
        """Return the module for `[tokens, heads, head_dim]`, of which a TP rank has some heads. All share a weight."""
        return _HeadNorm(self, head_dim, modules)

    def activation_bytes(self, sizes: PassSizes) -> ActivationBytes:
        return ActivationBytes(sizes.norm_copies * sizes.residual)

    def unmet_need(self, fast_path: str, dtype: torch.dtype, hidden_size: int) -> Unmet | None:
        if fast_path == "transformer_engine" and self.zero_centered:
            return Unmet("a model whose norms are not zero-centred")
        return None


class RMSNormModule(nn.Module):
    """An RMS norm that allows sequence parallelism, which Megatron's own refuses without Transformer Engine."""

    def __init__(self, kind: RMSNorm, size: int) -> None:
        super().__init__()
        self._kind = kind
        self.weight = nn.Parameter(torch.empty(size))

    def forward(self, states: Tensor) -> Tensor:
        return self._normalize(states, self.weight)

    def _normalize(self, states: Tensor, weight: Tensor) -> Tensor:
        if self._kind.zero_centered:  # in bf16, adding one would round most of the weight away
            scale = 1 + weight.float()
            return _rms_norm(states.float().contiguous(), scale, self._kind.eps).to(states.dtype)
        # For a norm of the keys, a view would keep all of the layer's QKV product alive until backward.
        return _rms_norm(states.contiguous(), weight, self._kind.eps)


def _rms_norm(states: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Return PyTorch's RMS norm. That is one kernel on a GPU, but a dozen on a CPU, unless it is compiled."""
    if states.is_cpu:
        return _cpu_rms_norm(states, weight, eps)
    return F.rms_norm(states, weight.shape, weight, eps)


@fused
def _cpu_rms_norm(states: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(states, weight.shape, weight, eps)


class _HeadNorm(RMSNormModule):
    """The norm of each head. A TP rank's gradient of the weight is only its own heads' part."""

    def __init__(self, kind: RMSNorm, head_dim: int, modules: ModuleBuilder) -> None:
        super().__init__(kind, head_dim)
        self._tp_group = modules.mesh.tp_group
        # With sequence parallelism, the optimizer sums every replicated weight's gradient over TP.
        self._sums_gradient = modules.tp > 1 and not modules.sequence_parallel

    def forward(self, states: Tensor) -> Tensor:
        weight: Tensor = self.weight
        if self._sums_gradient:
            weight = tensor_parallel.copy_to_tensor_model_parallel_region(weight, group=self._tp_group)
        return self._normalize(states, weight)


class NormAcrossHeads(nn.Module):
    """OLMo's norm of all of a token's queries or keys together. TP splits them, and so the weight too.

    `size` is their number in the whole model, and `local_size` that on this rank, with any padding.
    """

    def __init__(self, eps: float, size: int, local_size: int, modules: ModuleBuilder) -> None:
        super().__init__()
        self._eps = eps
        self._size = size
        self._tp_group = modules.mesh.tp_group
        self.weight = nn.Parameter(torch.empty(local_size))

    def forward(self, states: Tensor) -> Tensor:
        """Normalise `[tokens, heads, head_dim]`."""
        flat = states.flatten(1).float()
        squares = flat.square().sum(1, keepdim=True)
        # Every rank uses the sum, so its gradient is summed over the ranks as well.
        squares = tensor_parallel.reduce_from_tensor_model_parallel_region(squares, group=self._tp_group)
        squares = tensor_parallel.copy_to_tensor_model_parallel_region(squares, group=self._tp_group)
        normalized = flat * torch.rsqrt(squares / self._size + self._eps)
        return (normalized * self.weight).to(states.dtype).view(states.shape)
