"""Reading a model's `config.json`, and refusing one that asks for what the layers cannot compute."""

from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

from transformers import CONFIG_MAPPING, AutoConfig

from megarlhf.errors import UserError
from megarlhf.models.architecture import Architecture
from megarlhf.models.families import find_family
from megarlhf.models.families.family import Family
from megarlhf.models.layers.rotary import check_rope_type
from megarlhf.weights.config_files import read_config
from megarlhf.weights.quantization import check_quantization


class ModelConfig(NamedTuple):
    """One `config.json`, in each of the forms that it is used in."""

    family: Family
    raw: dict[str, Any]  # as the file has it
    whole: Any  # as Transformers reads it
    text: Any  # the language model's part of `whole`, which is all of it for a text model
    architecture: Architecture

    @property
    def mtp_layers(self) -> range:
        """The layers after the model's last, for multi-token prediction (MTP) in speculative decoding."""
        first = self.architecture.num_layers
        return range(first, first + (self.raw.get("num_nextn_predict_layers") or 0))


def load_model_config(folder: Path) -> ModelConfig:
    """Return the config of the model in a folder."""
    raw = read_config(folder)
    family = find_family(raw.get("model_type"))
    _check_rope_type(raw, family)

    try:
        whole = _read_with_transformers(folder, raw, family)
    except Exception as error:  # Transformers' validation raises errors of several libraries
        raise UserError(f"Transformers refuses config.json ({' '.join(str(error).split())}).") from None
    text = whole.get_text_config()
    text.tie_word_embeddings = whole.tie_word_embeddings
    if not getattr(text, "is_causal", True):  # in any family, Transformers then lets a token see later ones
        raise UserError("is_causal=false in config.json is for an embedding model, which cannot generate.")

    try:
        architecture = family.describe(text)
    except (TypeError, ArithmeticError) as error:  # Transformers lets null and text stand for some numbers
        raise UserError(f"a size or factor in config.json is no usable number ({error}). Fix it.") from None
    check_quantization(raw)
    return ModelConfig(family, raw, whole, text, architecture)


def _check_rope_type(raw: dict[str, Any], family: Family) -> None:
    """Refuse a RoPE scaling that is not supported, under its old or its new key, before Transformers reads it."""
    text = raw.get("text_config") or raw
    rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    if not (family.vision and rope_type in family.vision.rope_type_aliases):
        check_rope_type(rope_type)


def _read_with_transformers(folder: Path, raw: dict[str, Any], family: Family) -> Any:
    """Return the config as an object of Transformers' own class. A model's code is never run."""
    if not family.config_type:
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)
    return CONFIG_MAPPING[family.config_type].from_dict(deepcopy(raw) | {"model_type": family.config_type})
