"""The text of a response as rewards read it, where special tokens are what parts reasoning from the answer."""

import pytest

from megarlhf.data.response_text import response_decoder
from tests.support.templates import Reader, byte_tokenizer, needs_trl, real_template

pytestmark = needs_trl

ANALYSIS = "<|channel|>analysis<|message|>Is it 41?"
FINAL = "<|channel|>final<|message|>42"
NEXT = "<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("name", "sampled", "expected"),
    [
        ("gptoss", FINAL, "42"),
        ("gptoss", ANALYSIS + NEXT + FINAL, "<think>\nIs it 41?\n</think>\n\n42"),
        ("gptoss", ANALYSIS, "<think>\nIs it 41?"),
        ("gptoss", ANALYSIS + NEXT, "<think>\nIs it 41?\n</think>"),
        ("gptoss", ANALYSIS + NEXT + "<|channel|>fin", "<think>\nIs it 41?\n</think>"),
        ("gptoss", "No <bos>channel<|end|>at all", "No channel\n\nat all"),
        (
            "gptoss",
            " to=functions.f<|channel|>commentary json<|message|>{}<|call|>"
            f"<|start|>functions.f to=assistant<|channel|>commentary<|message|>1{NEXT}{FINAL}",
            "to=functions.f\n{}\n\nfunctions.f\n1\n\n42",
        ),
        ("mistral_medium_3_5", "[THINK]Is it 41?[/THINK]42[INST]", "<think>Is it 41?</think>42"),
        ("qwen3", f" <think>a</think> {FINAL}<|im_start|>", f" <think>a</think> {FINAL}"),
    ],
)
def test_reasoning_stands_between_think_tags_and_the_answer_has_no_header(name, sampled, expected):
    tokenizer = byte_tokenizer(real_template(name))
    assert response_decoder(tokenizer).decode(tokenizer.encode(sampled)) == expected


@pytest.mark.parametrize("name", ["gptoss", "mistral_medium_3_5"])
def test_a_logged_text_is_trained_as_the_tokens_that_it_came_from(name):
    tokenizer = byte_tokenizer(real_template(name))
    read = Reader(tokenizer)
    (sampled,) = read(prompt="Hi", response={"role": "assistant", "content": "42", "thinking": "Hm."}).group.responses
    text = response_decoder(tokenizer).decode(sampled.tokens[:-1])
    assert "".join(text.split()) == "<think>Hm.</think>42"
    assert read(prompt="Hi", response=text).group.responses[0].tokens == sampled.tokens
