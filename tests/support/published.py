"""Small random models of the families that `save_pretrained` alone does not write as their makers publish them."""

import json
from dataclasses import replace

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support.models import make_tokenizer, randomize
from tests.support.specimens import TEXT_SPECIMENS

_TEXT = {specimen.model_type: specimen for specimen in TEXT_SPECIMENS}


class Gemma3Specimen:
    """A Gemma 3 with a vision tower, and with no image processor."""

    model_type = "gemma3"

    def make_config(self, aligned=False):
        text = _TEXT["gemma3_text"]
        text_config = replace(text, config=text.config | {"final_logit_softcapping": None}).make_config(aligned)
        tower = {"hidden_size": 6, "intermediate_size": 5, "num_hidden_layers": 1, "num_attention_heads": 2}
        tower |= {"image_size": 8, "patch_size": 4, "vision_use_head": False}
        return AutoConfig.for_model("gemma3", text_config=text_config, vision_config=tower, mm_tokens_per_image=1)

    def save(self, folder, aligned=False):
        torch.manual_seed(0)
        randomize(AutoModelForImageTextToText.from_config(self.make_config(aligned))).save_pretrained(folder)
        make_tokenizer().save_pretrained(folder)
        return folder


class KimiSpecimen:
    """A DeepSeek-V3 under Kimi-K2's `model_type`, with files of code that fail if they are run."""

    model_type = "kimi_k2"
    CODE = ("configuration_deepseek.py", "modeling_deepseek.py")

    def make_config(self, aligned=False):
        return _TEXT["deepseek_v3"].make_config(aligned)

    def save(self, folder, aligned=False):
        _TEXT["deepseek_v3"].save(folder, aligned)
        auto_map = {
            "AutoConfig": "configuration_deepseek.DeepseekV3Config",
            "AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM",
        }
        config = json.loads((folder / "config.json").read_text()) | {"model_type": "kimi_k2", "auto_map": auto_map}
        (folder / "config.json").write_text(json.dumps(config))
        for name in self.CODE:
            (folder / name).write_text("raise SystemExit('A model\\'s own code was run.')\n")
        return folder


PUBLISHED_SPECIMENS = [Gemma3Specimen(), KimiSpecimen()]
