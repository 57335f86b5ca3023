"""SmolVLM, and other Idefics3 models: a Llama that reads an image as tiles, and then once whole."""

from typing import Any

from megarlhf.data.image_tokens import ImagePlaceholders
from megarlhf.errors import UserError
from megarlhf.models.architecture import Architecture
from megarlhf.models.families import llama
from megarlhf.models.families.family import Family
from megarlhf.models.vision.family import VisionFamily
from megarlhf.weights.checkpoint_format import CheckpointFormat

_AROUND = "<fake_token_around_image>"


def describe(config: Any) -> Architecture:
    """Return the architecture of the language model of an Idefics3, from its Transformers config."""
    if config.model_type != "llama":
        raise UserError(f"text_config.model_type {config.model_type!r} is not supported. Supported: llama.")
    return llama.describe(config)


def _placeholders(config: Any, processor: Any, width: int, height: int) -> ImagePlaceholders:
    """Return the text that stands for an image: its tiles, line by line, and then the whole image as one more tile."""
    tower = config.vision_config
    tile_edge = processor.max_image_size["longest_edge"]
    if tile_edge != tower.image_size or (processor.do_image_splitting and processor.size["longest_edge"] % tile_edge):
        raise UserError(
            f"its image processor needs {tower.image_size} for max_image_size, and a multiple of that for size."
        )
    tile = "<image>" * ((tile_edge // tower.patch_size) ** 2 // config.scale_factor**2)
    settings = {name: getattr(processor, name) for name in ("do_image_splitting", "max_image_size", "size")}
    _, num_rows, num_columns = processor.get_number_of_image_patches(height, width, settings)

    text = ""
    for row in range(1, num_rows + 1):
        text += "".join(f"{_AROUND}<row_{row}_col_{column}>{tile}" for column in range(1, num_columns + 1)) + "\n"
    if num_rows:
        text += "\n"
    return ImagePlaceholders(f"{text}{_AROUND}<global-img>{tile}{_AROUND}")


VISION = VisionFamily(
    tower_prefixes={"model.vision_model.": "vision_model.", "model.connector.": "connector."},
    processor_class="Idefics3ImageProcessorPil",
    placeholders=_placeholders,
    tower_inputs=("pixel_values", "pixel_attention_mask"),
)
CHECKPOINT = CheckpointFormat(decoder_prefixes=("model.text_model.",), module_prefix="model.text_model.")
FAMILIES = [Family(model_type="idefics3", describe=describe, vision=VISION, checkpoint=CHECKPOINT)]
