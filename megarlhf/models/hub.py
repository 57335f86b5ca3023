"""Finding a model's folder, on disk or on the Hugging Face hub."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from megarlhf.errors import UserError, first_line
from megarlhf.parallel.activity import activity

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
PROCESSOR_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "chat_template.json",
)


def find_folder(name: str, patterns: list[str]) -> Path:
    """The local folder of a model. From the hub, only files that match `patterns` are fetched."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists() or name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise UserError("no such folder. Give a Hugging Face folder, or a hub name such as Qwen/Qwen2-7B-Instruct.")
    try:
        with activity.unhurried():
            return Path(snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # the hub's client has no common base for its errors
        raise UserError(f"not a folder, and the hub did not serve it ({first_line(error)}). Check the name.") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        raise UserError(f"{path.name} is missing. Give a folder written by save_pretrained.") from None
    except ValueError as error:
        raise UserError(f"{path.name} is not valid JSON ({error}). Mend it, or download it again.") from None


def load_tokenizer(folder: Path) -> Any:
    """The folder's tokenizer, or None if it has no vocabulary."""
    if not any(any(folder.glob(pattern)) for pattern in ("tokenizer.json", "*.model", "vocab.*")):
        return None
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises plain exceptions
        raise UserError(f"the tokenizer cannot be read ({first_line(error)}). Download it again.") from None
