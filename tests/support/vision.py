"""Small random vision-language models, pictures for them, and what Transformers makes of both."""

import io
import json
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForImageTextToText, AutoProcessor, PreTrainedTokenizerFast

from megarlhf import Group, build_actor
from megarlhf.rollout.sampling import SamplingParams
from tests.support.models import WORDS, randomize
from tests.support.specimens import TEXT_SPECIMENS, TextSpecimen

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
_QWEN_MARKS = {
    "vision_start_token_id": "<|vision_start|>",
    "image_token_id": "<|image_pad|>",
    "vision_end_token_id": "<|vision_end|>",
    "video_token_id": "<|video_pad|>",
}
_IDEFICS_MARKS = ["<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>"]
_IDEFICS_MARKS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_TEMPLATE = (  # like the real ones, it takes only typed parts
    "<s>{% for m in messages %}<turn>{{ m.role }} {% for part in m.content %}"
    "{% if part.type == 'image' %}IMAGE{% elif part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}</s>"
    "{% endfor %}{% if add_generation_prompt %}<turn>assistant{% endif %}"
)

_TOWER = {"hidden_size": 16, "intermediate_size": 20, "patch_size": 4}


def _make_tokenizer(marks):
    core = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS + marks)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.add_special_tokens(WORDS[:4] + marks)
    return PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>", eos_token="</s>", pad_token="<unk>")


def _save_random(config, folder):
    torch.manual_seed(0)
    randomize(AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    return folder


@dataclass(frozen=True)
class IdeficsSpecimen:
    """An Idefics3, which cuts an image into at most four tiles and a view of all of it, of four tokens each."""

    model_type: str
    text: TextSpecimen

    def save(self, folder, aligned=False):
        tokenizer = _make_tokenizer(_IDEFICS_MARKS)
        images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
        transformers.Idefics3Processor(images, tokenizer, 4, _TEMPLATE.replace("IMAGE", "<image>")).save_pretrained(
            folder
        )
        config = transformers.Idefics3Config(
            text_config=self.text.make_config(aligned).to_dict() | {"vocab_size": len(tokenizer)},
            vision_config=_TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16},
            image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
            pad_token_id=0,
        )
        return _save_random(config, folder)


@dataclass(frozen=True)
class QwenSpecimen:
    """One of Qwen's vision-language models, which make a token of 8 by 8 pixels, and at most 20 of an image."""

    model_type: str
    text: TextSpecimen
    tower: dict = field(default_factory=dict)  # the keys of its config that are the family's own

    def save(self, folder, aligned=False):
        marks = list(_QWEN_MARKS.values())
        tokenizer = _make_tokenizer(marks)
        tokenizer.save_pretrained(folder)
        transformers.Qwen2VLImageProcessorPil(patch_size=4, min_pixels=64, max_pixels=1280).save_pretrained(folder)
        template = {"chat_template": _TEMPLATE.replace("IMAGE", "".join(marks[:3]))}
        (folder / "chat_template.json").write_text(json.dumps(template))
        text = self.text.make_config(aligned)
        config = transformers.AutoConfig.for_model(
            self.model_type,
            text_config=text.to_dict() | {"vocab_size": len(tokenizer)},
            vision_config=_TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": text.hidden_size} | self.tower,
            tie_word_embeddings=self.text.config.get("tie_word_embeddings", False),
            **{key: tokenizer.convert_tokens_to_ids(mark) for key, mark in _QWEN_MARKS.items()},
        )
        return _save_random(config, folder)


def _language_model(model_type, like, mrope_section, **changes):
    """Return a text model with the config of the text specimen `like`, and with M-RoPE."""
    (config,) = (specimen.config for specimen in TEXT_SPECIMENS if specimen.model_type == like)
    rope = {"rope_type": "default", "rope_theta": 50.0} | config.get("rope_parameters", {})
    return TextSpecimen(model_type, config | changes | {"rope_parameters": rope | {"mrope_section": mrope_section}})


_QWEN3_TOWER = {"num_position_embeddings": 9}
_DEEPSTACK = _QWEN3_TOWER | {"depth": 4, "deepstack_visual_indexes": [0, 1, 3]}
_QWEN2_5_SIZES = {"hidden_size": 72, "tie_word_embeddings": True}  # its heads must fill the hidden size
VISION_SPECIMENS = [
    IdeficsSpecimen("idefics3", TextSpecimen("llama", {"hidden_size": 27})),
    QwenSpecimen(
        "qwen2_5_vl",
        _language_model("qwen2_5_vl_text", "qwen3", [1, 2, 1], **_QWEN2_5_SIZES),
        {"window_size": 16, "fullatt_block_indexes": [1]},
    ),
    QwenSpecimen(  # the second of two pipeline stages has a layer that gets the tower's features, and one that does not
        "qwen3_vl",
        _language_model("qwen3_vl_text", "qwen3", [2, 1, 1], tie_word_embeddings=True, num_hidden_layers=4),
        _DEEPSTACK,
    ),
    QwenSpecimen(
        "qwen3_vl_moe",
        _language_model("qwen3_vl_moe_text", "qwen3_moe", [2, 1, 1]),
        _DEEPSTACK | {"deepstack_visual_indexes": [1, 2]},
    ),
    QwenSpecimen("qwen3_5", _language_model("qwen3_5_text", "qwen3_5_text", [1, 1, 1]), _QWEN3_TOWER),
    QwenSpecimen("qwen3_5_moe", _language_model("qwen3_5_moe_text", "qwen3_5_moe_text", [1, 1, 1]), _QWEN3_TOWER),
]


def save_vlm(folder, name):
    """Save the specimen of a model type, for which `qwen` and `idefics` are short."""
    model_type = {"qwen": "qwen2_5_vl", "idefics": "idefics3"}.get(name, name)
    (specimen,) = (specimen for specimen in VISION_SPECIMENS if specimen.model_type == model_type)
    return specimen.save(folder)


def picture(seed, width=24, height=16):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def as_bytes(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


# The same text with different images; the same image with different text; two images, and one twice; none.
PROMPTS = [
    ("w10 w11 <image> w12", [picture(0)]),
    ("w10 w11 <image> w12", [picture(1)]),
    ("w10 w11 <image> w13 w14", [picture(1)]),
    ("<image> w15 <image>", [picture(2, 9, 40), picture(3, 33, 33)]),
    ("<image><image> w9", [picture(0), picture(0)]),
    ("w16 w17", []),
]
RESPONSES = [[20, 21, 22, 2], [23], [24, 25]]


def inputs_for(path, text, images):
    """By Transformers' processor. Qwen's needs torchvision, for videos, so its one rule for images is applied here."""
    pieces = text.split("<image>")
    parts = [part for piece in pieces for part in ({"type": "image"}, {"type": "text", "text": piece})][1:]
    chat = [{"role": "user", "content": [part for part in parts if part.get("text") != ""]}]
    if "qwen" not in transformers.AutoConfig.from_pretrained(path).model_type:
        processor = AutoProcessor.from_pretrained(path)
        rendered = processor.apply_chat_template(chat, add_generation_prompt=True)
        return dict(processor(text=rendered, images=images or None, return_tensors="pt"))
    tokenizer, template = PreTrainedTokenizerFast.from_pretrained(path), (path / "chat_template.json").read_text()
    options = json.loads(template) | {"tokenize": False, "add_generation_prompt": True}
    first, *rest = tokenizer.apply_chat_template(chat, **options).split("<|image_pad|>")
    pixels = transformers.Qwen2VLImageProcessorPil.from_pretrained(path)(images, return_tensors="pt") if images else {}
    for grid, after in zip(pixels.get("image_grid_thw", []), rest, strict=True):
        first += "<|image_pad|>" * (int(grid.prod()) // 4) + after
    return {"input_ids": torch.tensor([tokenizer.encode(first)]), **pixels}


def continued(model, inputs, response):
    ids = torch.cat([inputs["input_ids"], torch.tensor([response], dtype=torch.long)], 1)
    more = {"mm_token_type_ids": (ids == model.config.image_token_id).int()} if "image_grid_thw" in inputs else {}
    model.model.rope_deltas = None  # or Qwen would carry them over from the last call
    return {key: value for key, value in inputs.items() if "pixel" in key or "grid" in key} | more | {"input_ids": ids}


def log_probs(model, inputs, response):
    logits = model(**continued(model, inputs, response)).logits[0, -len(response) - 1 : -1]
    return logits.log_softmax(1)[range(len(response)), response]


def load(path):
    options = {"dtype": torch.float32, "experts_implementation": "eager", "output_loading_info": True}
    model, report = AutoModelForImageTextToText.from_pretrained(path, **options)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model.eval()


def expected(path, prompts=PROMPTS, responses=RESPONSES):
    model, each = load(path), [inputs_for(path, *prompt) for prompt in prompts]
    return model, torch.cat([log_probs(model, inputs, ids) for inputs in each for ids in responses])


@cache
def log_probs_and_grad_norm(path):
    """What Transformers makes of `PROMPTS`, with the tower frozen."""
    model, found = expected(path)
    (-found.sum()).backward()
    trained = [weight.grad for key, weight in model.named_parameters() if not is_in_tower(key)]
    return found.detach(), float(torch.nn.utils.get_total_norm(trained))


def is_in_tower(key):
    return any(part in key for part in ("visual", "vision_model", "connector"))


def look(path, layout, prompts=PROMPTS, responses=RESPONSES, max_tokens=96, folder=None):
    """What a role makes of the prompts, on any ranks. With a `folder`, it also learns and is exported."""
    actor = build_actor(path, layout, max_tokens=max_tokens, trainable=bool(folder))
    ids = [actor.encode(*prompt) for prompt in prompts]
    rollout = actor._engine.generate(ids, SamplingParams(2, 5))
    groups = [Group(prompt, responses) for prompt in ids]
    result = {
        "log_probs": torch.cat(actor.log_probs(groups)),
        "sampled": [group.responses for group in rollout.groups],
        "gap": float((torch.cat(actor.log_probs(rollout.groups)) - rollout.log_probs).abs().max()),
    }
    if folder:
        actor.save_pretrained(folder / "before")
        result["update"] = actor.update(groups, lambda values, number: -values.sum(), lr=1e-3)
        actor.save_pretrained(folder / "after")
    return result | {"runs": actor.pretrained.tower(actor.dtype).runs}
