"""Where Transformers keeps a chat template: reading one from a file or a model, and writing one to an export."""

import re
from pathlib import Path
from typing import Any

from megarlhf.errors import UserError
from megarlhf.weights.config_files import read_json
from megarlhf.weights.hub import find_folder
from megarlhf.weights.model_files import (
    LEGACY_TEMPLATE_FILE,
    PROCESSOR_CONFIG,
    TEMPLATE_FILE,
    TEMPLATE_FOLDER,
    TOKENIZER_CONFIG,
    USUAL_NAMED_TEMPLATES,
)
from megarlhf.weights.other_formats import refuse_lfs_pointer

# A tokenizer's `chat_template`: Jinja source or, by name, that of several templates, such as `default` and `tool_use`.
TemplateSource = str | dict[str, str]

TEMPLATE_KEY = "chat_template"
# The JSON files that may hold a template under that key. A processor's comes first, since only it may write images.
JSON_FILES_WITH_TEMPLATE = (PROCESSOR_CONFIG, LEGACY_TEMPLATE_FILE, TOKENIZER_CONFIG)

_DEFAULT = "default"
_FILE_SUFFIXES = (".jinja", ".jinja2", ".j2", ".json", ".txt")  # a name with one of these is never sent to the hub
_MAX_TEMPLATE_BYTES = 2**20  # far above any template, and below a data or weights file that is named by mistake
_MAX_JSON_BYTES = 2**24  # a tokenizer's config also lists its added tokens


def read_chat_template(name: str) -> TemplateSource:
    """Return the template in a Jinja file, a JSON file such as `tokenizer_config.json`, a folder or a hub model."""
    path = Path(name).expanduser()
    if path.is_dir():
        template = template_in_folder(path)
    elif path.exists():
        template = _read_json_file(path) if path.suffix.lower() == ".json" else _read_jinja_file(path)
    elif path.suffix.lower() in _FILE_SUFFIXES:
        raise UserError("no such file. Name a Jinja file, or another model's folder or hub name.")
    else:
        template = template_in_folder(
            find_folder(name, (TEMPLATE_FILE, *USUAL_NAMED_TEMPLATES, *JSON_FILES_WITH_TEMPLATE))
        )
    if not template:
        raise UserError("it holds no chat template. Name a Jinja file, or a model that has one, such as a chat model.")
    if isinstance(template, dict) and _DEFAULT not in template:
        raise UserError(f"none of its chat templates is named {_DEFAULT}. Save the one to use as a Jinja file.")
    if isinstance(template, dict) and len(template) == 1:
        return template[_DEFAULT]
    return template


def jinja_files_of(template: TemplateSource) -> dict[str, str]:
    """Return the text of each file that holds a template in a model's folder, by its relative path."""
    by_name = template if isinstance(template, dict) else {_DEFAULT: template}
    return {
        TEMPLATE_FILE if name == _DEFAULT else f"{TEMPLATE_FOLDER}/{name}.jinja": source
        for name, source in by_name.items()
    }


def is_template_file(name: str) -> bool:
    """Return whether the file at this path within a model's folder holds a chat template and nothing else."""
    return name in (TEMPLATE_FILE, LEGACY_TEMPLATE_FILE) or name.startswith(f"{TEMPLATE_FOLDER}/")


def template_in_folder(folder: Path) -> TemplateSource | None:
    """Return a model's template: that of its Jinja files or, if it has none, that of a JSON file."""
    paths = {path.stem: path for path in sorted((folder / TEMPLATE_FOLDER).glob("*.jinja"))}
    if (folder / TEMPLATE_FILE).exists():
        paths[_DEFAULT] = folder / TEMPLATE_FILE
    if paths:
        return {name: _read_jinja_file(path) for name, path in paths.items()}
    for name in JSON_FILES_WITH_TEMPLATE:
        if (folder / name).exists() and (template := _read_json_file(folder / name)):
            return template
    return None


def _read_jinja_file(path: Path) -> str:
    _refuse_if_larger(path, _MAX_TEMPLATE_BYTES)
    refuse_lfs_pointer(path)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path.name} is not UTF-8. Save it as UTF-8.") from None
    except OSError as error:
        raise UserError(f"{path.name} cannot be read: {error.strerror}.") from None


def _read_json_file(path: Path) -> TemplateSource | None:
    """Return the template in a JSON file, where several are a list of objects with `name` and `template`."""
    _refuse_if_larger(path, _MAX_JSON_BYTES)
    stored = read_json(path).get(TEMPLATE_KEY)
    if isinstance(stored, str | None):
        return stored
    if isinstance(stored, list) and all(map(_is_named_template, stored)):
        return {entry["name"]: entry["template"] for entry in stored}
    raise UserError(f"{TEMPLATE_KEY} in {path.name} is neither text nor a list of named templates. Name a Jinja file.")


def _is_named_template(entry: Any) -> bool:
    """Return whether a JSON value is a template with a name that can also be a file's."""
    match entry:
        case {"name": str(name), "template": str()}:
            return bool(re.fullmatch(r"[\w-]{1,100}", name))
    return False


def _refuse_if_larger(path: Path, limit: int) -> None:
    if path.is_file() and path.stat().st_size > limit:
        raise UserError(f"{path.name} is over {limit >> 20} MiB, too large for a chat template. Name a Jinja file.")
