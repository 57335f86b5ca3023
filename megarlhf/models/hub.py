"""Finding a model's folder, on disk or on the Hugging Face hub.

Files are asked for by name, as Transformers asks for them: a mirror may serve a repository's files and not its listing.
"""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError
from transformers import AutoTokenizer

from megarlhf.errors import UserError, first_line
from megarlhf.parallel.activity import activity
from megarlhf.parallel.world import once_per_node

SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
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
_PARALLEL_DOWNLOADS = 8


def find_folder(name: str, files: Sequence[str] = (), weights: Sequence[str] = ()) -> Path:
    """Return a model's local folder. For a hub name, one rank of each node first fetches what is asked for.

    That is `config.json`, those of `files` that the model has, and the first of the `weights` files that it has, whole
    or in shards.
    """
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists() or name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise UserError("no such folder. Give a Hugging Face folder, or a hub name such as Qwen/Qwen2-7B-Instruct.")
    with activity.unhurried():
        return Path(once_per_node(json.dumps([name, files, weights]), partial(_download, name, files, weights)))


def list_weight_files(folder: Path, single_file: str = SINGLE_FILE) -> list[str]:
    """Return the names of the files that hold a model's weights: `single_file`, or the shards that its index lists."""
    index = folder / f"{single_file}.index.json"
    if (folder / single_file).exists() or not index.exists():
        return [single_file]
    return sorted(set(read_json(index)["weight_map"].values()))


def _download(name: str, files: Sequence[str], weights: Sequence[str]) -> str:
    """Fetch a model's files into the hub's cache, all from one commit, and return their folder."""
    try:
        folder = Path(hf_hub_download(name, "config.json")).parent
    except Exception as error:  # the hub's client has no common base for its errors
        raise UserError(f"not a folder, and the hub did not serve it ({first_line(error)}). Check the name.") from None
    fetch = partial(_fetch_if_present, name, folder)
    with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
        list(pool.map(fetch, files))
        for single_file in weights:
            if fetch(single_file) or fetch(f"{single_file}.index.json"):
                list(pool.map(fetch, list_weight_files(folder, single_file)))
                break
    return str(folder)


def _fetch_if_present(name: str, folder: Path, file: str) -> bool:
    """Fetch one file into the cache's `folder`, which is named after its commit. Return whether the model has it."""
    if try_to_load_from_cache(name, file, revision=folder.name) is None:  # neither there, nor known not to exist
        try:
            hf_hub_download(name, file, revision=folder.name)
        except Exception as error:
            # Offline, the cache is all there is. But a hub that is busy or broken has not said that the file is absent.
            response = getattr(error.__cause__, "response", None)
            if not isinstance(error, EntryNotFoundError) or getattr(response, "status_code", 404) not in (403, 404):
                reason = first_line(error.__cause__ or error)
                raise UserError(f"{file} cannot be downloaded ({reason}). Try again, or give a local folder.") from None
    return (folder / file).exists()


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
