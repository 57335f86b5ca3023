"""The tokenizer that a folder gives, where the class that Transformers picks does not suit the folder's files."""

import base64
import json
import shutil

import pytest
from tokenizers import Regex, Tokenizer, pre_tokenizers
from transformers import AutoTokenizer

from megarlhf import UserError
from megarlhf.weights.model_files import copied_files
from megarlhf.weights.tokenizer import load_tokenizer, read_eos_ids
from tests.support.models import make_tokenizer
from tests.support.tokenizer_files import byte_fallback_tokenizer, byte_level_tokenizer

TEXT = "a w10 w11 b,\n日本  12"


def save(tokenizer, folder, model_type, **tokenizer_config):
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | tokenizer_config))
    return folder


@pytest.mark.parametrize(
    ("make", "model_type", "class_name"),
    [
        (byte_level_tokenizer, "llama", "LlamaTokenizerFast"),  # only Transformers 5.17 takes it at its word
        (byte_level_tokenizer, "llama", "GemmaTokenizer"),
        (byte_fallback_tokenizer, "llama", "GPT2Tokenizer"),
        (byte_fallback_tokenizer, "qwen2", "LlamaTokenizer"),
        (make_tokenizer, "qwen2", "TokenizersBackend"),
    ],
)
def test_a_class_that_would_lose_text_gives_way_to_tokenizer_json(tmp_path, make, model_type, class_name):
    original = make()
    tokenizer = load_tokenizer(save(original, tmp_path, model_type, tokenizer_class=class_name, add_prefix_space=False))
    described = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    ids = described.encode(TEXT).ids
    assert tokenizer.encode(TEXT) == ids
    assert tokenizer.decode(ids, skip_special_tokens=True) == described.decode(ids)
    assert tokenizer.get_vocab() == described.get_vocab() and tokenizer.eos_token == original.eos_token


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (byte_level_tokenizer, {"tokenizer_class": "GPT2Tokenizer"}),  # it splits at spaces, and the file does not
        (byte_fallback_tokenizer, {"legacy": True}),
        (byte_fallback_tokenizer, {"add_prefix_space": False}),
    ],
)
def test_a_class_that_keeps_the_text_is_used_as_in_transformers(tmp_path, caplog, make, settings):
    tokenizer = load_tokenizer(save(make(), tmp_path, "llama", **settings))
    expected = AutoTokenizer.from_pretrained(tmp_path)
    assert type(tokenizer) is type(expected) and tokenizer.encode(TEXT) == expected.encode(TEXT)
    assert "AutoTokenizer" not in caplog.text


PIECES = [*(bytes([byte]) for byte in range(256)), b"12", b"23", b"aB", b"ab", b"abc"]
OWN_CLASS = """
raise SystemExit("This file must never run.")

class Own:
    pat_str = "|".join([r"\\d", r"[a-z]+", r"[^\\da-z]+"])

    def apply_chat_template(self, tools):
        tools = deep_sort_dict(tools)
"""


@pytest.fixture
def tiktoken_folder(tmp_path):
    """A tokenizer's files as Kimi-K2 has them."""
    lines = (b"%s %d\n" % (base64.b64encode(piece), rank) for rank, piece in enumerate(PIECES))
    (tmp_path / "tiktoken.model").write_bytes(b"".join(lines))
    (tmp_path / "tokenization_own.py").write_text(OWN_CLASS)
    (tmp_path / "chat_template.jinja").write_text("{{ tools | tojson }}")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "kimi_k2"}))
    added = {261: {"content": "[EOS]", "special": True}, 264: {"content": "<|call|>", "special": False}}
    config = {"auto_map": {"AutoTokenizer": ["tokenization_own.Own", None]}, "tokenizer_class": "Own"}
    config |= {"added_tokens_decoder": added, "eos_token": "[EOS]"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    return tmp_path


def test_a_tiktoken_vocabulary_is_split_by_the_pattern_of_its_own_class(tiktoken_folder, tmp_path_factory):
    export = tmp_path_factory.mktemp("export")
    for name in copied_files(tiktoken_folder):
        shutil.copy(tiktoken_folder / name, export)
    for folder in (tiktoken_folder, export):
        tokenizer = load_tokenizer(folder)
        ids = tokenizer.encode("123aBabcé<|call|>[EOS]")
        assert ids == [*b"123aB", 260, *"é".encode(), 264, 261] and tokenizer.eos_token_id == 261
        assert tokenizer.decode(ids, skip_special_tokens=True) == "123aBabcé<|call|>"
        shown = tokenizer.apply_chat_template(
            [{"role": "user"}], tools=[{"b": {"d": 1, "c": 2}, "a": 3}], tokenize=False
        )
        assert shown == '[{"a": 3, "b": {"c": 2, "d": 1}}]'


def test_a_tiktoken_vocabulary_without_its_pattern_needs_a_tokenizer_json(tiktoken_folder):
    original = load_tokenizer(tiktoken_folder)
    (tiktoken_folder / "tokenization_own.py").write_text("pat_str = make_pattern()")
    with pytest.raises(UserError, match=r"lacks the pattern.*put a tokenizer\.json"):
        load_tokenizer(tiktoken_folder)
    original.backend_tokenizer.save(str(tiktoken_folder / "tokenizer.json"))
    assert load_tokenizer(tiktoken_folder).encode("123abc[EOS]") == [*b"123", 260, 261]


@pytest.mark.parametrize("agrees", [True, False])
def test_the_pattern_in_tekken_json_decides_where_text_is_split(tiktoken_folder, tmp_path_factory, caplog, agrees):
    folder = tmp_path_factory.mktemp("mistral")
    tokenizer = load_tokenizer(tiktoken_folder)
    tokenizer.backend_tokenizer.pre_tokenizer[0] = pre_tokenizers.Split(Regex(r"\d" if agrees else r"\d+"), "isolated")
    save(tokenizer, folder, "mistral", tokenizer_class="PreTrainedTokenizerFast")
    (folder / "tekken.json").write_text(json.dumps({"config": {"pattern": r"\d"}}))
    assert load_tokenizer(folder).encode("123") == [*b"123"]
    assert ("fix_mistral_regex" not in caplog.text) == agrees


def test_the_eos_of_a_text_config_counts_where_there_is_no_generation_config(tmp_path):
    config = {"text_config": {"eos_token_id": 7}}
    assert read_eos_ids(tmp_path, config, None) == {7}
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, 106]}))
    assert read_eos_ids(tmp_path, config, None) == {1, 106}
