"""A tokenizer that is published as `tiktoken.model` and a Python class of its own, as Kimi-K2's is.

The class is never run. Its pattern for splitting text is read from its source, since Transformers would convert the
vocabulary with another model's pattern, and so give other tokens.
"""

import ast
import base64
from functools import wraps
from pathlib import Path
from typing import Any

from tokenizers import AddedToken
from transformers import TokenizersBackend
from transformers.convert_slow_tokenizer import TikTokenConverter

from megarlhf.errors import UserError
from megarlhf.weights.config_files import read_json
from megarlhf.weights.model_files import TOKENIZER_CONFIG, TOKENIZER_JSON, named_by_tokenizer_config
from megarlhf.weights.template_files import template_in_folder

TIKTOKEN_FILE = "tiktoken.model"
_PATTERN_NAME = "pat_str"
_SORTS_TOOLS = "deep_sort_dict(tools)"  # in the source of a class that sorts the schemas' keys for its chat template
_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token")


def load_tiktoken_tokenizer(folder: Path) -> TokenizersBackend:
    """Return a fast tokenizer that gives the ids which the folder's own class gives."""
    source = _source_of_class(folder)
    pattern = _read_pattern(source)
    if pattern is None:
        raise UserError(
            f"its tokenizer is {TIKTOKEN_FILE}, which lacks the pattern that splits text, and no Python file that "
            f"{TOKENIZER_CONFIG} names has a plain {_PATTERN_NAME}. Add the model's own file, which is read and never "
            f"run, or put a {TOKENIZER_JSON} of this vocabulary in the folder."
        )
    config = read_json(folder / TOKENIZER_CONFIG)
    backend = _Converter(str(folder / TIKTOKEN_FILE), pattern=pattern).converted()
    backend.add_tokens(_added_tokens(config, first_id=backend.get_vocab_size()))
    named = {name: _text_of_token(config[name]) for name in _NAMED_TOKENS if config.get(name)}
    tokenizer_class = _ToolSortingTokenizer if _SORTS_TOOLS in source else TokenizersBackend
    return tokenizer_class(tokenizer_object=backend, chat_template=template_in_folder(folder), **named)


class _Converter(TikTokenConverter):
    """Transformers' converter, without its need for the tiktoken package."""

    @staticmethod
    def load_tiktoken_bpe(tiktoken_url: str) -> dict[bytes, int]:
        lines = (line.split() for line in Path(tiktoken_url).read_bytes().splitlines() if line)
        return {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}


class _ToolSortingTokenizer(TokenizersBackend):
    """Gives its chat template the tools' schemas with their keys in alphabetical order."""

    @wraps(TokenizersBackend.apply_chat_template)
    def apply_chat_template(self, conversation: Any, tools: Any = None, **options: Any) -> Any:
        return super().apply_chat_template(conversation, tools=_with_sorted_keys(tools), **options)


def _with_sorted_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_sorted_keys(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return [_with_sorted_keys(entry) for entry in value]
    return value


def _source_of_class(folder: Path) -> str:
    """Return the text of the Python file that the tokenizer's config names, or "" if the folder has none."""
    paths = (folder / name for name in named_by_tokenizer_config(folder) if name.endswith(".py"))
    return next((path.read_text(encoding="utf-8") for path in paths if path.is_file()), "")


def _read_pattern(source: str) -> str | None:
    """Return the value of `pat_str`, if the source assigns it once: a string, or a list of strings that it joins."""
    values = [
        node.value
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Assign) and [ast.unparse(target) for target in node.targets] == [_PATTERN_NAME]
    ]
    match values:
        case [ast.Constant(value=str(pattern))]:
            return pattern
        case [ast.Call(func=ast.Attribute(ast.Constant(str(separator)), "join"), args=[ast.List(elts=parts)])]:
            texts = [part.value for part in parts if isinstance(part, ast.Constant) and isinstance(part.value, str)]
            return separator.join(texts) if len(texts) == len(parts) else None
    return None


def _added_tokens(config: dict[str, Any], first_id: int) -> list[AddedToken]:
    """Return the tokens after the vocabulary, in the order of their ids. Those that the config skips are reserved."""
    listed = {int(token_id): token for token_id, token in config.get("added_tokens_decoder", {}).items()}
    tokens = []
    for token_id in range(first_id, max(listed, default=0) + 1):
        token = listed.get(token_id, {"content": f"<|reserved_token_{token_id}|>", "special": True})
        tokens.append(AddedToken(token["content"], special=token.get("special", False), normalized=False))
    return tokens


def _text_of_token(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]
