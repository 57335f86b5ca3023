"""A model as a list of layers, each of which is made of kinds: a norm, attention, an MLP and so on.

Each file of `models/families` builds an `Architecture` from its own kind of Transformers config. What a part of a layer
is like, only its kind knows (`models/kinds`), and this file adds the kinds' answers up.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import product
from typing import Any

from megarlhf.errors import UserError
from megarlhf.models.kinds.cache_spec import CacheSize, CacheSpec, KVSpec
from megarlhf.models.kinds.kind import LayerKind, RoutingSpec
from megarlhf.models.kinds.norm import RMSNorm
from megarlhf.parallel.layout import Layout, divisors
from megarlhf.weights.param_spec import ParamSpec
from megarlhf.weights.spec_builder import SpecBuilder


@dataclass(frozen=True, kw_only=True)
class Layer:
    """The kinds of one decoder layer, under Megatron's names for their places. A norm that is None is left out.

    hidden += attention_output_norm(self_attention(input_layernorm(hidden)))
    hidden += mlp_output_norm(mlp(pre_mlp_layernorm(hidden)))
    """

    input_layernorm: LayerKind | None = None
    self_attention: LayerKind  # or whatever else mixes the tokens; only this one may have a cache
    attention_output_norm: LayerKind | None = None
    pre_mlp_layernorm: LayerKind | None = None
    mlp: LayerKind
    mlp_output_norm: LayerKind | None = None

    @classmethod
    def pre_norm(cls, attention: LayerKind, mlp: LayerKind, norm: LayerKind) -> "Layer":
        """Return a layer as Llama has it, with `norm` before attention and before the MLP, under Llama's names."""
        return cls(
            input_layernorm=replace(norm, name="input_layernorm"),
            self_attention=attention,
            pre_mlp_layernorm=replace(norm, name="post_attention_layernorm"),
            mlp=mlp,
        )

    @property
    def kinds(self) -> dict[str, LayerKind]:
        """The kinds that the layer has, by their places, in the order in which they run."""
        return {place.name: kind for place in fields(self) if (kind := getattr(self, place.name))}


@dataclass(frozen=True)
class MoESpec:
    """What all of a model's MoE layers have in common, and which they are."""

    layers: tuple[int, ...]
    num_experts: int
    top_k: int
    has_balancing_bias: bool


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A decoder: an embedding, layers, a final norm and a head."""

    layers: tuple[Layer, ...]
    final_norm: LayerKind
    hidden_size: int
    embedding_rows: int  # the config's `vocab_size`, which may be more than the tokenizer has tokens
    tie_embeddings: bool
    embedding_scale: float = 1.0  # multiplies the embeddings, but not a head that is tied to them
    logit_softcap: float | None = None  # the LM head's logits become `cap * tanh(logits / cap)`

    @classmethod
    def from_config(
        cls, config: Any, layers: Iterable[Layer], final_norm: LayerKind | None = None, **features: Any
    ) -> "Architecture":
        """Return a model of these layers, with the sizes that a Transformers config has under their usual names.

        The final norm is a plain RMS norm by default. `features` are further fields.
        """
        return cls(
            layers=tuple(layers),
            final_norm=final_norm or RMSNorm(eps=config.rms_norm_eps),
            hidden_size=config.hidden_size,
            embedding_rows=config.vocab_size,
            tie_embeddings=config.tie_word_embeddings,
            **features,
        )

    @property
    def num_layers(self) -> int:
        """The number of decoder layers."""
        return len(self.layers)

    @cached_property
    def kinds(self) -> Counter[LayerKind]:
        """The different kinds in the layers, each with how often it occurs."""
        return Counter(kind for layer in self.layers for kind in layer.kinds.values())

    @cached_property
    def moe(self) -> MoESpec | None:
        """The model's MoE layers, if it has any."""
        routings: dict[int, RoutingSpec] = {
            index: layer.mlp.routing for index, layer in enumerate(self.layers) if layer.mlp.routing
        }
        if not routings:
            return None
        routing, *others = set(routings.values())
        if others:
            raise UserError("its MoE layers differ in their number of experts or in top_k, which is not supported.")
        return MoESpec(tuple(routings), *routing)

    @property
    def expert_layers(self) -> tuple[int, ...]:
        """The indices of the MoE layers."""
        return self.moe.layers if self.moe else ()

    @cached_property
    def common_pre_norm_eps(self) -> float | None:
        """The `eps` of the RMS norms before attention and the MLP, if all layers have both, and all have the same."""
        norms = [norm for layer in self.layers for norm in (layer.input_layernorm, layer.pre_mlp_layernorm)]
        values = {norm.eps if isinstance(norm, RMSNorm) else None for norm in norms}
        return values.pop() if len(values) == 1 else None

    def decoder_specs(self) -> Iterator[ParamSpec]:
        """Yield the weight map's entries for all that lies between the embedding and the head."""
        for index, layer in enumerate(self.layers):
            specs = SpecBuilder(self.hidden_size, index, f"decoder.layers.{index}", f"model.layers.{index}")
            for place, kind in layer.kinds.items():
                yield from kind.param_specs(specs.within(place, kind.name))
        specs = SpecBuilder(self.hidden_size, self.num_layers - 1, "decoder", "model")
        yield from self.final_norm.param_specs(specs.within("final_layernorm", self.final_norm.name))

    def cache_specs(self, tp: int, max_length: int) -> dict[int, CacheSpec]:
        """Return what each layer caches on one of `tp` ranks, by its index, for sequences of up to `max_length` tokens.

        A window that no sequence outgrows counts as none, so that responses share their prompt's keys and values.
        """
        specs = {}
        for index, layer in enumerate(self.layers):
            spec = layer.self_attention.cache_spec(tp)
            if isinstance(spec, KVSpec) and spec.window and spec.window >= max_length:
                spec = spec._replace(window=None)
            if spec:
                specs[index] = spec
        return specs

    def cache_size(self, tp: int, max_length: int, itemsize: int) -> CacheSize:
        """Return the size of what `cache_specs` describes, over all layers."""
        sizes = [spec.size(itemsize) for spec in self.cache_specs(tp, max_length).values()]
        return CacheSize(sum(size.per_token for size in sizes), sum(size.per_sequence for size in sizes))

    def mixing_macs(self, length: int) -> int:
        """Return the multiply-accumulates of a sequence's first `length` tokens, besides those with the weights."""
        return sum(count * kind.mixing_macs(length) for kind, count in self.kinds.items())

    def check(self, layout: Layout, num_ranks: int, name: str = "The layout") -> None:
        """Refuse a layout in which `num_ranks` ranks cannot score or train this model. `name` starts the message."""
        layout.check(num_ranks, self.num_layers, self.moe.num_experts if self.moe else 0, name)
        if problem := self._layout_problem(layout):
            working = self._working_layouts(layout, num_ranks)
            alternatives = f" With its other settings as they are, these work: {'; '.join(working)}." if working else ""
            raise UserError(f"{name} {problem}.{alternatives}")

    def _layout_problem(self, layout: Layout) -> str | None:
        return next(filter(None, (kind.layout_problem(layout) for kind in self.kinds)), None)

    def _working_layouts(self, layout: Layout, num_ranks: int) -> list[str]:
        """Describe the layouts that differ from one only in TP and CP, and that all kinds can have on so many ranks."""
        return [
            other.describe()
            for tp, cp in product(divisors(num_ranks), repeat=2)
            if num_ranks % (tp * layout.pp * math.lcm(cp, layout.ep)) == 0
            and not self._layout_problem(other := replace(layout, tp=tp, cp=cp))
        ]
