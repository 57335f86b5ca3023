"""Reading a model's tokenizer, and the tokens that end its responses, from its folder."""

import json
import logging
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, pre_tokenizers
from transformers import AutoTokenizer, TokenizersBackend

from megarlhf.errors import UserError, first_line
from megarlhf.weights.config_files import read_json, token_ids
from megarlhf.weights.model_files import CONFIG, GENERATION_CONFIG, TOKENIZER_CONFIG, TOKENIZER_FILES, TOKENIZER_JSON
from megarlhf.weights.other_formats import refuse_lfs_pointer
from megarlhf.weights.tiktoken_files import TIKTOKEN_FILE, load_tiktoken_tokenizer

log = logging.getLogger(__name__)

_TEKKEN_FILE = "tekken.json"  # Mistral's own format
_TEKKEN_DEFAULTS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "add_bos_token": True}
# Holds what a tokenizer of the wrong kind loses: spaces, line breaks, capitals, digits and characters of several bytes.
_PROBE_TEXT = "The sum of 12 and 345 is x,\n\n\tand  it's (Über) café 日本語 🙂 text."


def load_tokenizer(folder: Path) -> Any:
    """Return the tokenizer in a model's folder, or None if the folder has no vocabulary.

    It is `AutoTokenizer`'s, unless that needs the folder's own code, or loses text which `tokenizer.json` keeps.
    """
    if not any(any(folder.glob(pattern)) for pattern in (TOKENIZER_JSON, _TEKKEN_FILE, "*.model", "vocab.*")):
        return None
    try:
        return _read_tokenizer(folder)
    except UserError:
        raise
    except Exception as error:  # the tokenizers library raises plain exceptions
        for name in TOKENIZER_FILES:
            refuse_lfs_pointer(folder / name)
        raise UserError(f"the tokenizer cannot be read ({first_line(error)}). Download it again.") from None


def _read_tokenizer(folder: Path) -> Any:
    has_json = (folder / TOKENIZER_JSON).exists()
    if (folder / TIKTOKEN_FILE).exists():
        return TokenizersBackend.from_pretrained(folder) if has_json else load_tiktoken_tokenizer(folder)
    if (folder / _TEKKEN_FILE).exists():
        return _read_beside_tekken(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if type(tokenizer) is TokenizersBackend or not has_json:
        return tokenizer
    return _checked_against_file(tokenizer, folder)


def _read_beside_tekken(folder: Path) -> TokenizersBackend:
    """Return the fast tokenizer of a folder with `tekken.json`, which splits text by that file's pattern.

    `AutoTokenizer` would depend on whether mistral-common is installed, whose backend takes no chat template. And some
    of Mistral's `tokenizer.json` files have another pattern than the one that the model was trained with.
    """
    defaults = {} if (folder / TOKENIZER_CONFIG).exists() else _TEKKEN_DEFAULTS
    tokenizer = TokenizersBackend.from_pretrained(folder, fix_mistral_regex=False, **defaults)
    pattern = read_json(folder / _TEKKEN_FILE)["config"]["pattern"]
    steps = tokenizer.backend_tokenizer.pre_tokenizer
    match json.loads(steps.__getstate__()) if steps else None:
        case {"pretokenizers": [{"type": "Split", "pattern": {"Regex": used}}, *_]} if used != pattern:
            log.warning(
                "In %s, %s splits text otherwise than %s, whose pattern is used. Elsewhere, load this tokenizer and "
                "its exports with mistral-common, or with fix_mistral_regex=True.",
                folder,
                TOKENIZER_JSON,
                _TEKKEN_FILE,
            )
            steps[0] = pre_tokenizers.Split(Regex(pattern), behavior="isolated")
    return tokenizer


def _checked_against_file(tokenizer: Any, folder: Path) -> Any:
    """Return a tokenizer of a model's own class if it agrees with `tokenizer.json`, or else one built from that file.

    Such a class takes only the vocabulary from the file, and has its own rules for splitting and joining text. It is
    kept if it merely splits elsewhere, as SmolLM2's does before digits, because the model is served with it.
    """
    described = Tokenizer.from_file(str(folder / TOKENIZER_JSON))
    described.no_truncation()
    described.no_padding()
    if _keeps_text(tokenizer, described):
        return tokenizer

    log.warning(
        "Transformers reads %s with %s, which changes text that its %s keeps, so that file is used as it is. "
        "Elsewhere, load this tokenizer and its exports with PreTrainedTokenizerFast, not AutoTokenizer.",
        folder,
        type(tokenizer).__name__,
        TOKENIZER_JSON,
    )
    # A class has default special tokens, which the folder need not name. Those that the file lacks are not the model's.
    special_tokens = {
        name: token for name, token in tokenizer.special_tokens_map.items() if described.token_to_id(token) is not None
    }
    return TokenizersBackend.from_pretrained(folder, **special_tokens)


def _keeps_text(tokenizer: Any, described: Tokenizer) -> bool:
    """Return whether a tokenizer's ids, decoded by it and by `described`, are the text that `described` preserves."""
    described_ids = described.encode(_PROBE_TEXT, add_special_tokens=False).ids
    try:
        ids = tokenizer.encode(_PROBE_TEXT, add_special_tokens=False, verbose=False)
    except Exception:  # its rules call for an unknown token, and the vocabulary has none
        return False
    texts = (
        described.decode(described_ids, skip_special_tokens=False),
        described.decode(ids, skip_special_tokens=False),
        tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False),
    )
    return len({text.strip() for text in texts}) == 1  # `add_prefix_space` in its config may overrule the file


def special_tokens_of(tokenizer: Any) -> dict[int, str]:
    """Return, by id, the text of each token that `skip_special_tokens` leaves out of a decoded text."""
    return {token_id: token.content for token_id, token in tokenizer.added_tokens_decoder.items() if token.special}


def read_eos_ids(folder: Path, raw_config: dict[str, Any], tokenizer: Any) -> frozenset[int]:
    """Return every id that a model's config, its generation config or its tokenizer, if any, names as an EOS."""
    ids = set(token_ids(raw_config, "eos_token_id", CONFIG))
    if (folder / GENERATION_CONFIG).exists():
        ids.update(token_ids(read_json(folder / GENERATION_CONFIG), "eos_token_id", GENERATION_CONFIG))
    elif not ids and isinstance(raw_config.get("text_config"), dict):  # where `generate` then looks, as for Qwen3.5
        ids.update(token_ids(raw_config["text_config"], "eos_token_id", CONFIG))
    if getattr(tokenizer, "eos_token_id", None) is not None:
        ids.add(tokenizer.eos_token_id)
    return frozenset(ids)
