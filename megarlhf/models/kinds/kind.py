"""What every kind of layer tells the rest of the library about itself."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import NamedTuple

import torch
from torch import nn

from megarlhf.errors import UserError
from megarlhf.models.kernels import Unmet
from megarlhf.models.kinds.cache_spec import CacheSpec
from megarlhf.models.layers.module_builder import ModuleBuilder
from megarlhf.parallel.layout import Layout
from megarlhf.weights.param_spec import ParamSpec
from megarlhf.weights.spec_builder import SpecBuilder

_OPTIONAL_NUMBERS = (int | None, float | None)


class RoutingSpec(NamedTuple):
    """How an MoE layer routes: each token goes to `top_k` of `num_experts`."""

    num_experts: int
    top_k: int
    has_balancing_bias: bool  # a bias without a gradient, which steers the choice


class ActivationBytes(NamedTuple):
    """An estimate of one module's activations for one micro-batch, on one rank."""

    saved: float  # from forward to backward
    temporary: float = 0  # on top of that, at the peak of its backward


@dataclass(frozen=True, kw_only=True)
class PassSizes:
    """The sizes of a pass over one micro-batch, from which a kind estimates its activations."""

    hidden_size: int
    layout: Layout
    num_tokens: int  # on one CP rank
    itemsize: int
    is_fused: bool  # the GPU's fused kernels run, which save less
    lora_rank: int  # 0 without LoRA. With it, all linear layers count as adapted, and each saves its A's output

    @property
    def column(self) -> int:
        """The bytes of one column of a `[tokens, width]` activation."""
        return self.num_tokens * self.itemsize

    @property
    def residual(self) -> float:
        """The bytes of the residual stream, which sequence parallelism splits."""
        return self.hidden_size * self.column / (self.layout.tp if self.layout.sequence_parallel else 1)

    @property
    def norm_copies(self) -> int:
        """How many times its own width a norm saves, with the linear layer after it."""
        return 2 if self.is_fused else 3


@dataclass(frozen=True, kw_only=True)
class LayerKind(ABC):
    """One part of a decoder layer, described by its sizes alone. A subclass is a frozen dataclass too.

    Its parameters are not among its fields: `param_specs` lists them, and the module from `build` computes with them.
    """

    name: str  # of its module in Hugging Face's layer, such as `self_attn`

    def __post_init__(self) -> None:
        """Refuse a size or a factor that is not a positive number. Transformers lets null and text stand for some."""
        for field in fields(self):
            value = getattr(self, field.name)
            is_number_field = field.type in (int, float) or (field.type in _OPTIONAL_NUMBERS and value is not None)
            if is_number_field and not (isinstance(value, int | float) and value > 0):
                raise UserError(
                    f"config.json gives its {type(self).__name__} layers a {field.name} of {repr(value)[:80]}, "
                    "and a positive number is needed. Fix it."
                )

    @abstractmethod
    def param_specs(self, specs: SpecBuilder) -> Iterable[ParamSpec]:
        """Return its entries in the weight map, one for each parameter of its module."""

    @abstractmethod
    def build(self, modules: ModuleBuilder) -> nn.Module:
        """Return one TP rank's module. Its parameters need only the right shapes, since the weight map fills them.

        A norm is called with the hidden states, and any other module with the pass's `LayerInputs` as well. The hidden
        states, like the result, are `[tokens, 1, hidden]`, of which sequence parallelism leaves a TP rank its share.
        """

    @abstractmethod
    def activation_bytes(self, sizes: PassSizes) -> ActivationBytes:
        """Estimate what its module keeps for backward, for the planner."""

    def cache_spec(self, tp: int) -> CacheSpec | None:
        """Return what it keeps between decoding steps on each of `tp` ranks, or None if it sees each token alone."""
        return None

    def mixing_macs(self, length: int) -> int:
        """Return its multiply-accumulates for a sequence's first `length` tokens, besides those with its weights."""
        return 0

    def layout_problem(self, layout: Layout) -> str | None:
        """Return why it cannot have a layout, in words that follow "The layout", or None if it can."""
        return None

    def unmet_need(self, fast_path: str, dtype: torch.dtype, hidden_size: int) -> Unmet | None:
        """Return why a model with this kind cannot take one of `kernels.*`, or None if it can."""
        if fast_path == "transformer_engine":  # its norms are part of its linear layers, which a kind must ask for
            return Unmet(f"a model of plain attention and dense MLPs, and this one has {type(self).__name__} layers")
        return None

    @property
    def fast_paths(self) -> frozenset[str]:
        """Those of `kernels.*` that only this kind of layer takes."""
        return frozenset()

    @property
    def routing(self) -> RoutingSpec | None:
        """How it routes tokens, if it is an MoE layer."""
        return None
