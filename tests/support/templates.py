"""Real chat templates, read from TRL's package, each with a byte-level tokenizer that has its marks as tokens."""

import re
import sys
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from megarlhf.config.schema import Config
from megarlhf.config.sections.data import DataConfig
from megarlhf.data.chat import Codec
from megarlhf.data.findings import Findings
from megarlhf.data.needs import training_need
from megarlhf.data.reader import RowReader
from megarlhf.data.rows import Row

FOLDER = Path(sys.prefix) / "trl/trl/chat_templates"
needs_trl = pytest.mark.skipif(not FOLDER.exists(), reason="`make setup` unpacks TRL's package")

TOOL_TEMPLATE = (
    "{% if tools %}<turn>system\n{{ tools | tojson }}{{ '<end>\\n' }}{% endif %}"
    "{% for m in messages if m.role in ('system', 'user', 'assistant', 'tool') %}<turn>{{ m.role + '\\n' }}"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}CALL {{ c.function.name }} {{ c.function.arguments | tojson }}{% endfor %}"
    "{{ '<end>\\n' }}{% endfor %}{% if add_generation_prompt %}{{ '<turn>assistant\\n' }}{% endif %}"
)

# Formats that TRL has no template of. These write what the makers' templates do, with the same demands on ids.
_OWN_TEMPLATES = {
    # Mistral 7B v0.3, NeMo and Mixtral 8x22B. The tools go before the user's last message, and the system text into it.
    "mistral_list": (
        "{% set rules = messages[0].content + '\\n\\n' if messages[0].role == 'system' else '' %}"
        "{% set question = messages | selectattr('role', 'eq', 'user') | list | last %}"
        "{% macro nine(id) %}{{ id if id | length == 9 else raise_exception('An id has 9 characters.') }}{% endmacro %}"
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}"
        "{% if tools and m is sameas question %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}"
        "[INST]{{ rules if loop.last }}{{ m.content }}[/INST]"
        "{% elif m.tool_calls %}[TOOL_CALLS][{% for c in m.tool_calls %}"
        "{{ dict(c.function, id=nine(c.id) | string) | tojson }}{{ ', ' if not loop.last }}{% endfor %}]{{ eos_token }}"
        "{% elif m.role == 'assistant' %}{{ m.content + eos_token }}{% elif m.role == 'tool' %}"
        '[TOOL_RESULTS]{"content": {{ m.content }}, "call_id": "{{ nine(m.tool_call_id) }}"}[/TOOL_RESULTS]'
        "{% endif %}{% endfor %}"
    ),
    # Kimi-K2. Only a call's id names its tool.
    "kimi_k2": (
        "{% set headers = {'user': '<|im_user|>', 'assistant': '<|im_assistant|>'} %}"
        "{% if tools %}<|im_system|>tool_declare<|im_middle|>{{ tools | tojson }}<|im_end|>{% endif %}"
        "{% for m in messages %}{{ headers.get(m.role, '<|im_system|>') + (m.name or m.role) }}<|im_middle|>"
        "{% if m.role == 'tool' %}## Return of {{ m.tool_call_id }}{{ '\\n' }}{% endif %}{{ m.content }}"
        "{% for c in m.tool_calls %}{{ '<|tool_calls_section_begin|>' if loop.first }}<|tool_call_begin|>{{ c.id }}"
        "<|tool_call_argument_begin|>{{ c.function.arguments | tojson }}<|tool_call_end|>"
        "{{ '<|tool_calls_section_end|>' if loop.last }}{% endfor %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_assistant|>assistant<|im_middle|>{% endif %}"
    ),
}

_MISTRAL_MARKS = re.compile(r"\[/?(?:INST|THINK|ARGS|TOOL_CALLS|TOOL_RESULTS|AVAILABLE_TOOLS)\]")
_MARKS = re.compile(r"<\|[\w\"]+\|?>|<\w+\|>|<\uff5c[^<>]+?\uff5c>|<(?:start|end)_of_turn>|<turn>|<end>")
_MERGES = [("Ċ", "Ċ"), ("Ġ", "t"), ("Ġt", "h"), ("Ġ", "a")]  # so that tokens can span the end of a generation prompt


def real_template(name):
    return _OWN_TEMPLATES.get(name) or (FOLDER / f"{name}.jinja").read_text()


def byte_tokenizer(template):
    """Like a base model's, its EOS is not the token with which the template ends a turn."""
    vocab = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, _MERGES)]
    backend = Tokenizer(models.BPE({token: number for number, token in enumerate(vocab)}, _MERGES))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<bos>", eos_token="<eos>")
    tokenizer.add_tokens(sorted({*_MARKS.findall(template), *_MISTRAL_MARKS.findall(template)}), special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


class Reader:
    """Reads rows one at a time, as a run does."""

    def __init__(self, tokenizer, task="sft", eos=(), **settings):
        lengths = {"max_prompt_length": 20_000, "max_response_length": 20_000}
        self.config = Config(task=task, data=DataConfig(**lengths | settings))
        self.findings = Findings()
        codec = Codec(tokenizer, len(tokenizer), set(tokenizer.convert_tokens_to_ids([tokenizer.eos_token, *eos])))
        self._reader = RowReader(self.config, training_need(self.config), codec, self.findings)

    def __call__(self, **columns):
        self.findings.rows += 1
        return self._reader.read(Row(lambda: columns, "rows.jsonl", self.findings.rows))

    def said(self):
        return " ".join(self.findings.messages("data.train_files", self.config.data).values())


def sequences_of(prompt, response):
    """A response's trunk and branches, each as a whole sequence of ids with its mask."""
    mask = [True] * len(response) if response.loss_mask is None else response.loss_mask.tolist()
    starts = [*(branch.start for branch in response.branches), len(response)]
    yield [*prompt, *response[: starts[0]]], [False] * len(prompt) + mask[: starts[0]]
    for (start, fork), stop in zip(response.branches, starts[1:], strict=True):
        yield [*prompt, *response[:fork], *response[start:stop]], [False] * (len(prompt) + fork) + mask[start:stop]


def trained_spans(prompt, response, stop_ids=()):
    """Each run of trained tokens, which also ends at any of `stop_ids`, as the ids before it and its own."""
    spans = []
    for ids, mask in sequences_of(prompt, response):
        for at, is_trained in enumerate(mask):
            if is_trained and (not mask[at - 1] or ids[at - 1] in stop_ids):
                spans.append((ids[:at], []))
            if is_trained:
                spans[-1][1].append(ids[at])
    return spans
