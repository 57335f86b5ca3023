"""What a vision-language family declares, besides the architecture of its language model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from megarlhf.data.image_tokens import ImagePlaceholders


@dataclass(frozen=True)
class VisionFamily:
    """Which of a checkpoint's tensors are a family's vision tower, and how its images become tokens.

    Where checkpoints differ in a prefix of the tower's keys, the first that is listed is the published one.
    """

    tower_prefixes: dict[str, str]  # from a prefix of the tower's keys to its prefix in Transformers' base model
    processor_class: str  # the image processor in Transformers that works without torchvision
    # Given the config, the image processor, and an image's width and height, it returns the text that stands for it.
    placeholders: Callable[[Any, Any, int, int], ImagePlaceholders]
    tower_inputs: tuple[str, ...]  # the processor's outputs that the tower takes
    rope_type_aliases: tuple[str, ...] = ()  # other names in its config.json, which Transformers reads as `default`

    def tower_name(self, key: str) -> str | None:
        """Map a checkpoint key to its name in Transformers' base model, or to None if it is not the tower's."""
        for key_prefix, name_prefix in self.tower_prefixes.items():
            if key.startswith(key_prefix):
                return name_prefix + key.removeprefix(key_prefix)
        return None

    def published_key(self, name: str) -> str:
        """Map the name of a tower's tensor in Transformers' base model to its published key."""
        for key_prefix, name_prefix in self.tower_prefixes.items():
            if name.startswith(name_prefix):
                return key_prefix + name.removeprefix(name_prefix)
        return name
