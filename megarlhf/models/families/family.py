"""What a model family declares."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from megarlhf.models.architecture import Architecture
from megarlhf.models.vision.family import VisionFamily
from megarlhf.weights.checkpoint_format import CheckpointFormat


@dataclass(frozen=True, kw_only=True)
class Family:
    """The models whose config.json has one `model_type`."""

    model_type: str
    # From the Transformers config of the language model to its layers. It raises `UserError` for a value that it does
    # not handle, since a model must never load and compute something else.
    describe: Callable[[Any], Architecture]
    vision: VisionFamily | None = None  # if it reads images
    checkpoint: CheckpointFormat = field(default_factory=CheckpointFormat)  # how its files name and lay out tensors
    config_type: str | None = None  # if Transformers lacks `model_type`: the one whose config class reads config.json
