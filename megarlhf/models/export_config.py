"""The files of an exported model other than its weights: the config, the tokenizer and any processor."""

import json
import logging
import shutil
from copy import deepcopy
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch

from megarlhf.models.pretrained import Pretrained
from megarlhf.models.score_padding import SKIPS_PAD
from megarlhf.models.transformer import Transformer
from megarlhf.weights.config_files import read_json, token_ids
from megarlhf.weights.model_files import CONFIG, GENERATION_CONFIG, copied_files, needs_own_code
from megarlhf.weights.template_files import (
    JSON_FILES_WITH_TEMPLATE,
    TEMPLATE_KEY,
    TemplateSource,
    is_template_file,
    jinja_files_of,
)

log = logging.getLogger(__name__)

_DTYPE_KEYS = ("torch_dtype", "dtype")
_warned_of_padding: WeakSet[Pretrained] = WeakSet()  # every checkpoint writes a config, and one warning is enough


def write_config(model: Transformer, dtype: torch.dtype, folder: Path, warn_of_padding: bool) -> None:
    """Write the source's config and tokenizer to a folder, changed only where the trained model differs from it."""
    source = model.pretrained
    config = deepcopy(source.raw_config)
    _set_dtype(config, dtype)
    config.pop("quantization_config", None)
    if not needs_own_code(config):
        config.pop("auto_map", None)  # it names files of code, which are not copied
    if source.stored.mtp_tensors:
        config["num_nextn_predict_layers"] = 0
    if model.weight_map.scalar_head:
        name_by_convention = type(source.whole_config).__name__.replace("Config", "ForSequenceClassification")
        config["architectures"] = [source.classifier_class or name_by_convention]
        if len(config.get("id2label", ())) != 1:
            config.update(id2label={"0": "LABEL_0"}, label2id={"LABEL_0": 0})
        _set_pad(config, source, warn_of_padding)
    dump_json(folder / CONFIG, config)
    for name in _files_to_copy(source):
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(source.folder / name, folder / name)
    if source.vision:
        source.vision.save_overrides(folder)
    if source.new_chat_template:
        _write_chat_template(source.new_chat_template, folder)
    if _new_eos_ids(source):
        _write_eos_ids(source, folder)


def files_beside_config(source: Pretrained) -> list[str]:
    """Return the relative paths of the files that an export of this model has besides `config.json` and its weights."""
    names = _files_to_copy(source)
    if source.new_chat_template:
        names += jinja_files_of(source.new_chat_template)
    if _new_eos_ids(source) and GENERATION_CONFIG not in names:
        names.append(GENERATION_CONFIG)
    return names


def _files_to_copy(source: Pretrained) -> list[str]:
    """Return the files that an export takes from its source. Those of a replaced chat template stay behind."""
    names = copied_files(source.folder)
    if source.new_chat_template:
        return [name for name in names if not is_template_file(name)]
    return names


def _write_chat_template(template: TemplateSource, folder: Path) -> None:
    """Write a template to an export, and take the old one out of the JSON files, which a processor would prefer."""
    for name, text in jinja_files_of(template).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    for name in JSON_FILES_WITH_TEMPLATE:
        if (folder / name).exists() and TEMPLATE_KEY in (content := read_json(folder / name)):
            del content[TEMPLATE_KEY]
            dump_json(folder / name, content)


def _new_eos_ids(source: Pretrained) -> set[int]:
    """Return the tokens that ended a turn in training, and that the source's files do not name as an EOS."""
    return {*source.eos_ids, *source.special_stop_ids} - source.own_eos_ids


def _write_eos_ids(source: Pretrained, folder: Path) -> None:
    """List every EOS in an export's generation config, where Transformers' `generate` and vLLM read them."""
    path = folder / GENERATION_CONFIG
    if path.exists():
        generation = read_json(path)
    else:  # Transformers took these from the model's config, which it will not do beside this file
        inherited = {key: getattr(source.config, key, None) for key in ("bos_token_id", "pad_token_id")}
        generation = {key: token for key, token in inherited.items() if token is not None and token >= 0}
    listed = token_ids(generation, "eos_token_id", GENERATION_CONFIG)  # they stay first: `generate` pads with the first
    unlisted = sorted(source.own_eos_ids - set(listed)) + sorted(_new_eos_ids(source))
    generation["eos_token_id"] = listed + unlisted
    generation.pop("_from_model_config", None)  # it no longer is, and must not be derived from that again
    dump_json(path, generation)


def _set_dtype(config: dict[str, Any], dtype: torch.dtype) -> None:
    """Set the dtype under whichever keys a config and its parts have for it, or else under `dtype`."""
    dtype_name = str(dtype).removeprefix("torch.")
    keys = [key for key in _DTYPE_KEYS if key in config] or ["dtype"]
    config.update(dict.fromkeys(keys, dtype_name))
    for part_name in ("text_config", "vision_config"):
        if part := config.get(part_name):
            part.update({key: dtype_name for key in _DTYPE_KEYS if part.get(key)})


def _set_pad(config: dict[str, Any], source: Pretrained, warn_of_padding: bool) -> None:
    """Give the config of a critic or reward model the pad with which Transformers scores a batch as we do."""
    pad_id, warning = source.score_padding(source.gets_new_head)
    if pad_id != source.config.pad_token_id:
        (config.get("text_config") or config)["pad_token_id"] = pad_id
    if source.gets_new_head and pad_id is not None:
        config[SKIPS_PAD] = True
    if warning and warn_of_padding and source.classifier_class and source not in _warned_of_padding:
        _warned_of_padding.add(source)
        log.warning("Transformers cannot score every padded batch with the export of %s. %s", source.name, warning)


def dump_json(path: Path, content: object) -> None:
    """Write a JSON file, indented as Transformers does."""
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
