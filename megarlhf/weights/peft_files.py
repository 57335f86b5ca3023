"""A LoRA adapter in PEFT's format: its two files, the keys of its tensors, and the variants that are refused."""

import math
from pathlib import Path
from typing import Any

from megarlhf.errors import UserError
from megarlhf.weights.config_files import read_json
from megarlhf.weights.headers import Header, read_file_headers
from megarlhf.weights.other_formats import ADAPTER_CONFIG, refuse_lfs_pointer

ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_FILES = (ADAPTER_CONFIG, ADAPTER_WEIGHTS)
KEY_PREFIX = "base_model.model."  # before a tensor's name in Transformers' model
MERGE_WITH_PEFT = "Merge it into its base model with PEFT's `merge_and_unload`, and give the result as the model."

# If one of these is set, the adapter is more than `scale * B @ A` with one rank and one scale.
_VARIANT_KEYS = (
    "use_dora",
    "lora_bias",
    "rank_pattern",
    "alpha_pattern",
    "target_parameters",
    "layer_replication",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "use_qalora",
    "use_bdlora",
    "arrow_config",
    "kasa_config",
    "monteclora_config",
)
# The others, such as PiSSA, also change the base weights, which PEFT does again each time that it loads the adapter.
_PLAIN_INITIALISATIONS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica")


def read_adapter_config(folder: Path) -> dict[str, Any]:
    """Return the config of a plain LoRA adapter, and refuse that of any other."""
    if not (folder / ADAPTER_CONFIG).exists():
        hint = f"Give {folder / 'adapter'}" if (folder / "adapter" / ADAPTER_CONFIG).exists() else "Give a PEFT adapter"
        raise UserError(f"it has no {ADAPTER_CONFIG}. {hint}.")
    config = read_json(folder / ADAPTER_CONFIG)
    if config.get("peft_type") != "LORA":
        raise UserError(f"its peft_type is {repr(config.get('peft_type'))[:80]}, and not LORA. {MERGE_WITH_PEFT}")
    variants = [key for key in _VARIANT_KEYS if config.get(key)]
    if str(config.get("init_lora_weights")).lower() not in _PLAIN_INITIALISATIONS:
        variants.append("init_lora_weights")
    if variants:
        value = repr(config[variants[0]])[:80]
        raise UserError(f"{ADAPTER_CONFIG} has {variants[0]}={value}, which is not supported. {MERGE_WITH_PEFT}")
    for key, types, kind in (("r", (int,), "a whole number"), ("lora_alpha", (int, float), "a number")):
        if type(config.get(key)) not in types or not 0 < config[key] < math.inf:
            raise UserError(f"{key} in {ADAPTER_CONFIG} must be {kind} above 0, not {repr(config.get(key))[:80]}.")
    return config


def read_adapter_headers(folder: Path) -> list[Header]:
    """Return the headers of an adapter's tensors."""
    path = folder / ADAPTER_WEIGHTS
    if not path.exists() and path.with_suffix(".bin").exists():
        raise UserError(
            "its weights are pickled, which is not read. Load it with PEFT, and `save_pretrained` it again."
        )
    refuse_lfs_pointer(path)
    return list(read_file_headers(path))
