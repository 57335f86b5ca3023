"""A vision-language checkpoint's image processor, and the shape of its tower."""

import json
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModel
from transformers.initialization import no_init_weights

from megarlhf.data.image_tokens import NEEDS_PILLOW, ImageCodec, ImagePlaceholders
from megarlhf.errors import UserError, first_line
from megarlhf.models.vision.family import VisionFamily
from megarlhf.models.vision.template import use_processor_template
from megarlhf.weights.config_files import read_json
from megarlhf.weights.model_files import PROCESSOR_CONFIG
from megarlhf.weights.shard_slice import Shape

_IMAGE_PROCESSOR_CONFIG = "preprocessor_config.json"  # `PROCESSOR_CONFIG` may hold the same, under `image_processor`


class VisionProcessor:
    """The vision side of one checkpoint. `overrides` are the user's changes to the image processor's settings.

    It also changes `tokenizer`, so that its chat template takes messages with images. Training on text needs no image
    processor, so one that cannot be opened is reported only for an image, or for `overrides`.
    """

    def __init__(
        self, family: VisionFamily, config: Any, folder: Path, tokenizer: Any, overrides: dict[str, Any]
    ) -> None:
        self.family = family
        self.config = config
        self._overrides = overrides
        self._why_no_images = _why_no_images(folder, tokenizer)
        settings: dict[str, Any] = {}
        if not self._why_no_images:
            self.image_processor, settings = self._open_image_processor(folder)
        elif overrides:
            raise UserError(f"model.processor_kwargs cannot be applied: {self._why_no_images}")
        self.codec = ImageCodec(
            tokenizer, config.image_token_id, self._placeholders_for, json.dumps(settings, sort_keys=True)
        )
        if tokenizer is not None:
            use_processor_template(tokenizer, folder)

    def _open_image_processor(self, folder: Path) -> tuple[Any, dict[str, Any]]:
        """Return the image processor, and those of its settings that affect an image's pixels."""
        import transformers

        processor_class = getattr(transformers, self.family.processor_class)
        valid_keys = processor_class.valid_kwargs.__annotations__
        stored_settings = processor_class.get_image_processor_dict(folder)[0]
        known_keys = {*valid_keys, *stored_settings}
        if unknown := sorted(self._overrides.keys() - known_keys):
            raise UserError(f"its image processor has no {unknown[0]}. Choose from: {', '.join(sorted(known_keys))}.")
        try:
            image_processor = processor_class.from_dict(stored_settings | self._overrides)
            self.family.placeholders(self.config, image_processor, 100, 100)  # some settings fail only on an image
        except UserError:
            raise
        except Exception as error:  # Transformers' validation raises errors of several libraries
            raise UserError(f"its image processor's settings are not valid ({first_line(error)}).") from None
        if not image_processor.do_resize:
            raise UserError("its image processor must resize. Set do_resize to true.")
        settings = {key: value for key, value in (stored_settings | self._overrides).items() if key in valid_keys}
        return image_processor, settings

    def _placeholders_for(self, width: int, height: int) -> ImagePlaceholders:
        if self._why_no_images:
            raise UserError(self._why_no_images)
        return self.family.placeholders(self.config, self.image_processor, width, height)

    @property
    def num_deepstack_layers(self) -> int:
        """How many of the language model's first layers have features from within the tower added to their output."""
        tower = self.config.vision_config
        # A config keeps any key of its file, also one that its tower ignores. So its class must declare this one.
        if not hasattr(type(tower), "deepstack_visual_indexes"):
            return 0
        return len(set(tower.deepstack_visual_indexes) & set(range(tower.depth)))

    def build_tower(self, dtype: torch.dtype) -> Any:
        """Return the tower without weights: Transformers' base model, around a language model with no layers."""
        config = deepcopy(self.config)
        text_config = config.get_text_config()
        text_config.num_hidden_layers = 0
        text_config.layer_types = []
        text_config.vocab_size = 1
        text_config.pad_token_id = None
        with no_init_weights():
            return AutoModel.from_config(config, dtype=dtype, attn_implementation="sdpa").eval().requires_grad_(False)

    def tower_shapes(self) -> dict[str, Shape]:
        """Return the shapes of the tower's tensors, by their names in Transformers' base model."""
        with torch.device("meta"):
            tensors = self.build_tower(torch.float32).state_dict()
        prefixes = tuple(self.family.tower_prefixes.values())
        return {name: tuple(tensor.shape) for name, tensor in tensors.items() if name.startswith(prefixes)}

    def save_overrides(self, folder: Path) -> None:
        """Write the overrides into the processor's files in an export, so that it sees images as training did."""
        if not self._overrides:
            return
        for name in (_IMAGE_PROCESSOR_CONFIG, PROCESSOR_CONFIG):
            if (folder / name).exists():
                content = read_json(folder / name)
                settings = content if name == _IMAGE_PROCESSOR_CONFIG else content.get("image_processor", {})
                settings.update(self._overrides)
                (folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def _why_no_images(folder: Path, tokenizer: Any) -> str | None:
    """Return what keeps a checkpoint from reading images, and the way out, or None if nothing does."""
    if not find_spec("PIL"):
        return NEEDS_PILLOW
    if tokenizer is None:
        return "the model's folder has no tokenizer, which images need. Save the model's processor there."
    is_in_processor = (folder / PROCESSOR_CONFIG).exists() and "image_processor" in read_json(folder / PROCESSOR_CONFIG)
    if not is_in_processor and not (folder / _IMAGE_PROCESSOR_CONFIG).exists():
        return (
            f"the model's folder has no {_IMAGE_PROCESSOR_CONFIG}, which images need. Copy it there from the model "
            "that this one was made from."
        )
    return None
