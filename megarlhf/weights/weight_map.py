"""The weight map: which Hugging Face tensors each Megatron parameter of a model is made of.

It is a list of param specs, one for each parameter, which the model's kinds of layer write, and does not depend on the
layout. For any layout and any rank, it gives the shard slices that the rank holds. Everything that handles weights
derives from that one answer:

    loading        reads each shard slice's box from the safetensors files
    checkpoints    store each shard slice under its tensor's name and box, so any layout can read them
    resharding     intersects the shard slices of two layouts (`reshard_plan`)
    export         is a reshard to whole tensors
    the planner    adds up their sizes, without building a model
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from megarlhf.parallel.layout import Layout, RankCoords
from megarlhf.weights.lora import AdapterSpecs, LoRASpec, module_of
from megarlhf.weights.param_spec import ParamSpec
from megarlhf.weights.shard_slice import Shape, ShardSlice

if TYPE_CHECKING:
    from megarlhf.models.architecture import Architecture

# Hugging Face tensors
EMBEDDING = "model.embed_tokens.weight"
LM_HEAD = "lm_head.weight"
# The Megatron parameter of the LM head, or of the scalar head
OUTPUT_WEIGHT = "output_layer.weight"


class ScalarHead(NamedTuple):
    """The head of a critic or reward model, as its checkpoint names it."""

    name: str = "score"
    bias: bool = False


def canonical_name(parameter: str) -> str:
    """Return the map's name for a parameter. Transformer Engine keeps a norm's weight in the linear layer after it."""
    parameter = parameter.replace("self_attention.linear_qkv.layer_norm_", "input_layernorm.")
    return parameter.replace("mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm.")


class WeightMap:
    """The weight map of a language model or, given a `ScalarHead`, of a critic or reward model.

    With `lora`, it has the adapters' parameters too.
    """

    def __init__(
        self, architecture: "Architecture", scalar_head: ScalarHead | None = None, lora: LoRASpec | None = None
    ) -> None:
        self.architecture = architecture
        self.scalar_head = scalar_head
        self.lora = lora
        self.tied = architecture.tie_embeddings and not scalar_head  # whether the LM head is the embedding
        self.adapters: dict[str, AdapterSpecs] = {}  # by the parameter that they adapt
        self._active_elements_by_tp: dict[int, float] = {}
        self._specs = []
        for spec in _model_specs(architecture, scalar_head):
            self._specs.append(spec)
            if lora and not lora.modules.isdisjoint(map(module_of, spec.tensors)):
                self.adapters[spec.parameter] = AdapterSpecs(spec, lora)
                self._specs += self.adapters[spec.parameter].params

        # These four are about the Hugging Face tensors.
        self.tensors = {name: shape for spec in self._specs for name, shape in spec.tensors.items()}
        self.router_biases = {name for spec in self._specs if spec.is_router_bias for name in spec.tensors}
        self.split_by_columns = {name for spec in self._specs if spec.dim == 1 for name in spec.tensors}
        self.num_elements = sum(map(math.prod, self.tensors.values()))

    @property
    def num_parameters(self) -> int:
        """The number of parameters as Transformers counts them, to which a router's balancing bias is a buffer."""
        return self.num_elements - sum(math.prod(self.tensors[name]) for name in self.router_biases)

    @property
    def num_trained_elements(self) -> int:
        """The number of parameters that a role with this map trains, if it is trained at all."""
        return sum(map(math.prod, self.adapter_file_tensors.values())) if self.lora else self.num_parameters

    @cached_property
    def without_adapters(self) -> "WeightMap":
        """The map of the base model, which is also that of the model with its adapters merged."""
        return WeightMap(self.architecture, self.scalar_head) if self.lora else self

    @property
    def linear_modules(self) -> list[str]:
        """The Hugging Face modules that LoRA can adapt."""
        return [module_of(tensor) for spec in self._specs if spec.is_linear for tensor in spec.tensors]

    @cached_property
    def adapter_file_tensors(self) -> dict[str, Shape]:
        """The tensors that are trained under LoRA: the adapters', and those of any scalar head."""
        return {name: shape for spec in self._specs if not self.is_base(spec) for name, shape in spec.tensors.items()}

    def is_base(self, spec: ParamSpec) -> bool:
        """Return whether a parameter is one that LoRA freezes: neither an adapter nor a scalar head."""
        return not (spec.is_adapter or (self.scalar_head and spec.parameter.startswith("output_layer.")))

    def is_trained(self, spec: ParamSpec, trainable: bool) -> bool:
        """Return whether a parameter has a gradient, in a role that is `trainable` or not."""
        return trainable and not spec.is_router_bias and not self.is_frozen_base(spec, trainable)

    def is_frozen_base(self, spec: ParamSpec, trainable: bool) -> bool:
        """Return whether a parameter stays as the base model has it, so that roles can share one tensor for it."""
        return self.is_base(spec) and (self.lora is not None or not trainable)

    def is_merged(self, spec: ParamSpec) -> bool:
        """Return whether a parameter is an adapter, or a weight that generation has with its adapters merged in."""
        return spec.is_adapter or spec.parameter in self.adapters

    def param_specs(self, layout: Layout, pp_rank: int) -> list[ParamSpec]:
        """Return the specs of the parameters that a PP rank has."""
        layers = set(layout.layers(self.architecture.num_layers, pp_rank))
        specs = [spec for spec in self._specs if spec.layer in layers]
        if self.tied and layout.pp == 1:  # the head is the embedding itself, not a second copy
            return [spec for spec in specs if spec.parameter != OUTPUT_WEIGHT]
        return specs

    def shard_slices(self, layout: Layout, coords: RankCoords) -> list[ShardSlice]:
        """Return the shard slices of all the parameters that one rank holds."""
        specs = self.param_specs(layout, coords.pp_rank)
        return [shard_slice for spec in specs for shard_slice in spec.shard_slices(layout, coords)]

    def count_by_sharding(self, layout: Layout, pp_rank: int) -> Counter[ParamSpec]:
        """Count a PP rank's parameters by their `sharding_key`. The model's first spec with a key stands for all."""
        return Counter(self._representatives[spec] for spec in self.param_specs(layout, pp_rank))

    @cached_property
    def _representatives(self) -> dict[ParamSpec, ParamSpec]:
        """For each spec, the model's first one with the same `sharding_key`."""
        first_by_key: dict[Hashable, ParamSpec] = {}
        return {spec: first_by_key.setdefault(spec.sharding_key, spec) for spec in self._specs}

    @cached_property
    def num_active_elements(self) -> int:
        """The number of weights that one token is multiplied with, not counting the embedding and the LM head."""
        return round(sum(self._active_share(spec) * sum(map(math.prod, spec.tensors.values())) for spec in self._specs))

    def active_elements_per_rank(self, tp: int) -> float:
        """Return a TP rank's part of `num_active_elements`, with its padding, which is computed with all the same."""
        if tp not in self._active_elements_by_tp:
            self._active_elements_by_tp[tp] = sum(
                self._active_share(spec) * math.prod(spec.shape(Layout(tp)))
                if spec.units and not spec.experts
                else self._active_share(spec) * math.prod(spec.shape(Layout())) / tp  # the ranks split the tokens
                for spec in self._specs
            )
        return self._active_elements_by_tp[tp]

    def _active_share(self, spec: ParamSpec) -> float:
        if spec.is_adapter or not spec.tensors.keys().isdisjoint((EMBEDDING, LM_HEAD)):
            return 0
        moe = self.architecture.moe
        return moe.top_k / moe.num_experts if moe and spec.experts else 1


def _model_specs(model: "Architecture", scalar_head: ScalarHead | None) -> Iterator[ParamSpec]:
    """Yield the specs of all of a model's parameters, from the embedding to the head."""
    table_shape = (model.embedding_rows, model.hidden_size)
    last_layer = model.num_layers - 1
    yield ParamSpec(
        "embedding.word_embeddings.weight", {EMBEDDING: table_shape}, layer=0, units=model.embedding_rows, aligned=True
    )
    yield from model.decoder_specs()
    if scalar_head is None:
        head = EMBEDDING if model.tie_embeddings else LM_HEAD
        yield ParamSpec(OUTPUT_WEIGHT, {head: table_shape}, last_layer, units=model.embedding_rows, aligned=True)
    else:
        yield ParamSpec(OUTPUT_WEIGHT, {f"{scalar_head.name}.weight": (1, model.hidden_size)}, last_layer)
        if scalar_head.bias:
            yield ParamSpec("output_layer.bias", {f"{scalar_head.name}.bias": (1,)}, last_layer)
