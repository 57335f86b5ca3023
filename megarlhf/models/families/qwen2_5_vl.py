"""Qwen2.5-VL: a Qwen2 that reads an image at its own shape, with RoPE positions in time, rows and columns (M-RoPE)."""

from typing import Any

from megarlhf.data.image_tokens import ImagePlaceholders
from megarlhf.errors import UserError
from megarlhf.models.architecture import Architecture
from megarlhf.models.families import qwen2
from megarlhf.models.families.family import Family
from megarlhf.models.kinds.attention import head_dim_of
from megarlhf.models.layers.rotary import Rope
from megarlhf.models.vision.family import VisionFamily
from megarlhf.weights.checkpoint_format import CheckpointFormat


def describe(config: Any) -> Architecture:
    """Return the architecture of the language model of a Qwen2.5-VL, from its Transformers config."""
    sections = config.rope_parameters.get("mrope_section", [16, 24, 24])
    return qwen2.describe(config, rope=Rope.from_config(config, head_dim_of(config)).in_sections(sections))


def _placeholders(config: Any, processor: Any, width: int, height: int) -> ImagePlaceholders:
    """Return the text that stands for an image, one token for each merged patch, and the grid of those patches."""
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    token_edge = processor.patch_size * processor.merge_size  # in pixels
    limits = processor.size
    try:
        height, width = smart_resize(height, width, token_edge, limits["shortest_edge"], limits["longest_edge"])
    except ValueError as error:
        raise UserError(f"the model's processor refuses it ({error}). Crop or pad it.") from None
    num_rows = height // token_edge
    num_columns = width // token_edge
    return ImagePlaceholders("<|image_pad|>" * (num_rows * num_columns), (num_rows, num_columns))


VISION = VisionFamily(
    tower_prefixes={"visual.": "visual.", "model.visual.": "visual."},
    processor_class="Qwen2VLImageProcessorPil",
    placeholders=_placeholders,
    tower_inputs=("pixel_values", "image_grid_thw"),
    rope_type_aliases=("mrope",),
)
CHECKPOINT = CheckpointFormat(
    decoder_prefixes=("model.", "model.language_model."), module_prefix="model.language_model."
)
FAMILIES = [Family(model_type="qwen2_5_vl", describe=describe, vision=VISION, checkpoint=CHECKPOINT)]
