"""The supported families, by the `model_type` of their config.json."""

from collections.abc import Callable
from typing import Any

from megarlhf.models.architecture import Architecture
from megarlhf.models.families import llama, qwen2, qwen3

FAMILIES: dict[str, Callable[[Any], Architecture]] = {
    "llama": llama.describe,
    "qwen2": qwen2.describe,
    "qwen3": qwen3.describe,
}
