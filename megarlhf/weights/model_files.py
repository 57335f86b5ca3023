"""The names of the files in a Hugging Face model's folder: its weights, its tokenizer and its processor."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from megarlhf.errors import UserError
from megarlhf.weights.config_files import read_json

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER_JSON = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
PROCESSOR_CONFIG = "processor_config.json"
SINGLE_FILE = "model.safetensors"  # the weights, if they are in one file
INDEX = "model.safetensors.index.json"  # which file has which tensor, if they are in several
TEMPLATE_FILE = "chat_template.jinja"
LEGACY_TEMPLATE_FILE = "chat_template.json"  # only a processor reads it
TEMPLATE_FOLDER = "additional_chat_templates"
# The named templates that are asked for by name, so that a mirror can serve them without a listing.
USUAL_NAMED_TEMPLATES = (f"{TEMPLATE_FOLDER}/tool_use.jinja", f"{TEMPLATE_FOLDER}/rag.jinja")
TOKENIZER_FILES = (
    TOKENIZER_JSON,
    TOKENIZER_CONFIG,
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "tiktoken.model",
    "tekken.json",
    TEMPLATE_FILE,
    *USUAL_NAMED_TEMPLATES,
)
PROCESSOR_FILES = (
    "preprocessor_config.json",
    PROCESSOR_CONFIG,
    "video_preprocessor_config.json",
    LEGACY_TEMPLATE_FILE,
)
# All that a model may have under a fixed name, besides its config and its weights.
OPTIONAL_FILES = (GENERATION_CONFIG, *TOKENIZER_FILES, *PROCESSOR_FILES)
_RELATIVE_IMPORT = re.compile(r"^[ \t]*from \.(\w+) import", re.MULTILINE)


def is_weight_file(name: str) -> bool:
    """Return whether an export may hold weights, or their index, at this relative path."""
    return name in (SINGLE_FILE, INDEX) or bool(re.fullmatch(r"model-\d{5,}-of-\d{5,}\.safetensors", name))


def is_model_file(name: str) -> bool:
    """Return whether Transformers may read a file at this relative path as part of any model."""
    if re.fullmatch(rf"{TEMPLATE_FOLDER}/[^/]+\.jinja", name):
        return True
    return is_weight_file(name) or name in (CONFIG, *OPTIONAL_FILES)


def list_weight_files(folder: Path, single_file: str = SINGLE_FILE) -> list[str]:
    """Return the names of the files that hold a model's weights: `single_file`, or the shards that its index lists."""
    index = folder / f"{single_file}.index.json"
    if (folder / single_file).exists() or not index.exists():
        return [single_file]
    match read_json(index):
        case {"weight_map": dict(shards)} if shards and all(map(is_relative_path, shards.values())):
            return sorted(set(shards.values()))
    raise UserError(f"{index.name} has no weight_map from tensors to files. Fix it, or download it again.")


def copied_files(folder: Path) -> list[str]:
    """Return the relative paths of the files in a model's folder that an export takes from it."""
    listed = [name for name in OPTIONAL_FILES if (folder / name).exists()]
    code = [name for name in model_code_files(folder) if (folder / name).is_file()]
    return list(dict.fromkeys([*listed, *unlisted_tokenizer_files(folder), *code]))


def needs_own_code(config: dict[str, Any]) -> bool:
    """Return whether other programs load a model with the code that its config names: if Transformers has none."""
    if not config.get("auto_map"):
        return False
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

    return str(config.get("model_type")) not in CONFIG_MAPPING_NAMES


def model_code_files(folder: Path) -> list[str]:
    """Return the files of any code that a model needs elsewhere: those in its `auto_map`, and those that they import.

    The code is never run here. The imports of a file that is not in the folder are unknown.
    """
    config = read_json(folder / CONFIG) if (folder / CONFIG).exists() else {}
    if not needs_own_code(config) or not isinstance(config["auto_map"], dict):
        return []
    names = _files_of_classes(config["auto_map"].values())
    for name in names:  # which grows
        if (folder / name).is_file():
            modules = _RELATIVE_IMPORT.findall((folder / name).read_text(encoding="utf-8", errors="replace"))
            names += sorted(set(filter(is_relative_path, (f"{module}.py" for module in modules))) - set(names))
    return names


def unlisted_tokenizer_files(folder: Path) -> list[str]:
    """Return the relative paths of a tokenizer's files that `TOKENIZER_FILES` cannot name in advance.

    They are other named chat templates and SentencePiece models, and the vocabularies and code that its config names.
    """
    templates = [f"{TEMPLATE_FOLDER}/{file.name}" for file in (folder / TEMPLATE_FOLDER).glob("*.jinja")]
    vocabularies = [file.name for pattern in ("*.model", "tokenizer.model.*") for file in folder.glob(pattern)]
    names = {*templates, *vocabularies, *named_by_tokenizer_config(folder)} - set(TOKENIZER_FILES)
    return sorted(name for name in names if (folder / name).is_file())


def named_by_tokenizer_config(folder: Path) -> list[str]:
    """Return the files that `tokenizer_config.json` refers to: versioned vocabularies, and a custom class's code."""
    if not (folder / TOKENIZER_CONFIG).exists():
        return []
    config = read_json(folder / TOKENIZER_CONFIG)
    names = []
    match config:
        case {"fast_tokenizer_files": list(versioned)}:
            names += versioned
    match config:
        case {"auto_map": {"AutoTokenizer": list(classes)} | list(classes)}:
            names += _files_of_classes(classes)
    return [name for name in names if is_relative_path(name) and "/" not in name]


def _files_of_classes(classes: Iterable[object]) -> list[str]:
    """Return the files of an `auto_map`'s classes. `module.Class` has one, and `owner/name--module.Class` has none."""
    names = [f"{name.rpartition('.')[0]}.py" for name in classes if isinstance(name, str) and "--" not in name]
    return [name for name in dict.fromkeys(names) if is_relative_path(name) and "/" not in name]


def is_relative_path(name: Any) -> bool:
    """Return whether a value from a model's JSON can name a file within the model's folder."""
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name.encode()) < 256):
        return False
    return not Path(name).is_absolute() and ".." not in Path(name).parts
