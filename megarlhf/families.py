"""What a file of your own needs to add a model family, or a kind of layer. `docs/families.md` is the guide."""

from megarlhf.models.architecture import Architecture, Layer
from megarlhf.models.families import register_family
from megarlhf.models.families.family import Family
from megarlhf.models.kinds.attention import Attention
from megarlhf.models.kinds.cache_spec import KVSpec, StateSpec, StateTensor
from megarlhf.models.kinds.delta_net import GatedDeltaNet
from megarlhf.models.kinds.experts import Experts
from megarlhf.models.kinds.kind import ActivationBytes, LayerKind, PassSizes
from megarlhf.models.kinds.latent_attention import LatentAttention
from megarlhf.models.kinds.mlp import MLP
from megarlhf.models.kinds.norm import RMSNorm
from megarlhf.models.layers.attention_options import AttentionOptions
from megarlhf.models.layers.layer_inputs import LayerInputs
from megarlhf.models.layers.module_builder import ModuleBuilder
from megarlhf.models.layers.recurrence import Recurrence, Runs
from megarlhf.models.layers.rotary import Rope
from megarlhf.weights.param_spec import ParamSpec
from megarlhf.weights.spec_builder import SpecBuilder

__all__ = [
    "MLP",
    "ActivationBytes",
    "Architecture",
    "Attention",
    "AttentionOptions",
    "Experts",
    "Family",
    "GatedDeltaNet",
    "KVSpec",
    "LatentAttention",
    "Layer",
    "LayerInputs",
    "LayerKind",
    "ModuleBuilder",
    "ParamSpec",
    "PassSizes",
    "RMSNorm",
    "Recurrence",
    "Rope",
    "Runs",
    "SpecBuilder",
    "StateSpec",
    "StateTensor",
    "register_family",
]
