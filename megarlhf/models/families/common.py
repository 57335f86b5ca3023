"""Readers of the config keys that several families share."""

from collections.abc import Collection, Iterable
from typing import Any

from megarlhf.errors import UserError
from megarlhf.models.architecture import Architecture, Layer
from megarlhf.models.kinds.kind import LayerKind
from megarlhf.models.kinds.norm import RMSNorm

FULL_ATTENTION = "full_attention"
SLIDING_ATTENTION = "sliding_attention"


def pre_norm_decoder(
    config: Any, attentions: Iterable[LayerKind], mlps: Iterable[LayerKind], norm: RMSNorm | None = None
) -> Architecture:
    """Return a model whose layers have these kinds, and Llama's norms: before attention, before the MLP, and last."""
    norm = norm or RMSNorm(eps=config.rms_norm_eps)
    layers = [Layer.pre_norm(attention, mlp, norm) for attention, mlp in zip(attentions, mlps, strict=True)]
    return Architecture.from_config(config, layers, norm)


def in_every_layer(config: Any, kind: LayerKind) -> list[LayerKind]:
    """Return one kind, once for each layer."""
    return [kind] * config.num_hidden_layers


def layer_types(config: Any, supported: Collection[str] = (FULL_ATTENTION, SLIDING_ATTENTION)) -> list[str]:
    """Return a config's `layer_types`, and refuse one that the family does not have."""
    for layer_type in config.layer_types:
        if layer_type not in supported:
            raise UserError(f"layer type {layer_type!r} is not supported. Supported: {', '.join(supported)}.")
    return config.layer_types


def window_of(config: Any, layer_type: str) -> int | None:
    """Return the sliding window of a layer of some type, or None if it attends to all earlier tokens."""
    if layer_type != SLIDING_ATTENTION:
        return None
    if not config.sliding_window:
        raise UserError("layer_types has sliding_attention, and no sliding_window is in force. Check config.json.")
    return config.sliding_window


def require(config: Any, **values: object) -> None:
    """Refuse a config in which any of these keys has another value."""
    for key, value in values.items():
        if getattr(config, key, value) != value:
            raise UserError(f"{key}={getattr(config, key)} is not supported. Supported: {value}.")
