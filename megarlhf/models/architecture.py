"""What a model family tells the rest of the library about one model."""

from dataclasses import dataclass
from typing import Any

from megarlhf.errors import UserError


@dataclass(frozen=True)
class Architecture:
    """A decoder with RMS norms, rotary positions, grouped-query attention and a SwiGLU MLP."""

    layers: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    head_dim: int
    embedding_rows: int
    norm_eps: float
    tied: bool
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False

    @classmethod
    def from_config(cls, config: Any, **features: bool) -> "Architecture":
        """Read the sizes that Transformers' decoders all name alike, and refuse what the layers cannot do."""
        if config.hidden_act != "silu":
            raise UserError(f"hidden_act {config.hidden_act!r} is not supported. Supported: silu.")
        if "sliding_attention" in (getattr(config, "layer_types", None) or ()):
            raise UserError("sliding-window attention is not supported. Set use_sliding_window to false.")
        if getattr(config, "quantization_config", None):
            raise UserError("quantised weights are not supported. Use the model's bf16, fp16 or fp32 release.")
        return cls(
            layers=config.num_hidden_layers,
            hidden=config.hidden_size,
            ffn=config.intermediate_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
            embedding_rows=config.vocab_size,
            norm_eps=config.rms_norm_eps,
            tied=config.tie_word_embeddings,
            **features,
        )
