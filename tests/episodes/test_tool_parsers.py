"""Tool parsers, against the calls that real chat templates write, and on the worst that a policy can write."""

import json
import pickle
import random
import re
import time

import pytest

from megarlhf.data.chat_template import ChatTemplate
from megarlhf.episodes.tool_parsers import MalformedCall, find_tool_parser
from megarlhf.errors import UserError
from tests.support.templates import TOOL_TEMPLATE, byte_tokenizer, needs_trl, real_template

ARGUMENTS = {
    "zip": "75001",
    "note": ' two\nlines; "é" </tool_call> <think> </function> \\',
    "days": 3,
    "scale": 0.5,
    "exact": True,
    "hours": [1, {"a": None}],
    "unit": None,
}
TYPES = {"zip": "string", "note": "string", "days": "integer", "scale": "number", "exact": "boolean", "hours": "array"}
PROPERTIES = {key: {"type": name} for key, name in TYPES.items()} | {"unit": {"type": "string", "nullable": True}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": PROPERTIES}}}]
BAD = "malformed"

GOOD = {
    "hermes": '<tool_call>\n{"name": "f", "arguments": {"days": 3}}\n</tool_call>',
    "qwen3_xml": "<tool_call>\n<function=f>\n<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>",
    "llama3_json": '<|python_tag|>{"name": "f", "parameters": {"days": 3}}',
    "glm45": "<tool_call>f\n<arg_key>days</arg_key>\n<arg_value>3</arg_value>\n</tool_call>",
    "kimi_k2": (
        "<|tool_calls_section_begin|><|tool_call_begin|>f<|tool_call_argument_begin|>"
        '{"days": 3}<|tool_call_end|><|tool_calls_section_end|>'
    ),
    "mistral": '[TOOL_CALLS][{"name": "f", "arguments": {"days": 3}}]',
    "olmo3": "<function_calls>f(days=3)</function_calls>",
}
HARMONY = '<|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"days": 3}<|end|>'


def call(name="f", **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def parse(setting, text, starts_in_reasoning=False):
    return find_tool_parser(setting, None).parse(text, TOOLS, starts_in_reasoning)


def outcomes(parsed):
    return [BAD if isinstance(entry, MalformedCall) else entry for entry in parsed.calls]


def check_is_harmless(parsed):
    json.dumps(parsed, allow_nan=False, ensure_ascii=False).encode()
    assert pickle.loads(pickle.dumps(parsed)) == parsed
    for entry in parsed.calls:
        if isinstance(entry, MalformedCall):
            assert len(entry.reason.splitlines()) == 1
            assert len(entry.reason) <= 200


@needs_trl
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen2_5", "hermes"),
        ("qwen3_thinking_2507", "hermes"),
        ("qwen3_coder", "qwen3_xml"),
        ("qwen3_5_think", "qwen3_xml"),
        ("nemotron_3_nano", "qwen3_xml"),
        ("llama3_1", "llama3_json"),
        ("qwen3_vl", "hermes"),
        ("glm4moe", "glm45"),
        ("glm4_7", "glm45"),
        ("kimi_k2", "kimi_k2"),
        ("mistral_list", "mistral"),
        ("mistral_medium_3_5", "mistral"),
        ("olmo3_instruct", "olmo3"),
        ("gptoss", "harmony"),
    ],
)
def test_auto_reads_back_the_calls_that_a_template_writes(name, expected):
    tokenizer = byte_tokenizer(real_template(name))
    parser = find_tool_parser("auto", ChatTemplate.of(tokenizer))
    calls = [call(**ARGUMENTS)] if name in ("llama3_1", "gptoss") else [call(**ARGUMENTS), call("g")]
    ids = ["functions.f:7", "functions.g:8"] if name == "kimi_k2" else ["abcDEF123", "abcDEF124"]
    with_ids = [{"id": id_, **entry} for id_, entry in zip(ids, calls, strict=False)]
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "", "tool_calls": with_ids}]
    whole = tokenizer.apply_chat_template(messages, tokenize=False)
    turn = re.split(r"assistant(?:<\|end_header_id\|>)?|\[/INST\]", whole)[-1]
    turn = re.sub(r"(<\|(im_end|eot_id|call)\|>|<eos>)\s*$", "", turn)
    assert parser.name == expected
    expected_calls = with_ids if name in ("kimi_k2", "mistral_list") else calls
    assert json.dumps(parser.parse(turn, TOOLS, False).calls) == json.dumps(expected_calls)  # in which 1 is not True


@needs_trl
@pytest.mark.parametrize(("name", "problem"), [("smollm2", "writes none"), ("gemma4", "call:probe")])
def test_auto_says_what_to_set_if_no_format_fits(name, problem):
    with pytest.raises(UserError, match=rf"{problem}.*rollout\.tool_parser.*model\.chat_template"):
        find_tool_parser("auto", ChatTemplate.of(byte_tokenizer(real_template(name))))


def test_auto_falls_back_on_the_tokenizers_response_template():
    tokenizer = byte_tokenizer(TOOL_TEMPLATE)
    calls = {
        "open_pattern": r"CALL (?P<name>\w+) ",
        "close_pattern": "(?=CALL )|$",
        "repeats": True,
        "content": "json",
        "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
    }
    fields = {"tool_calls": calls, "content": {"content": "text"}}
    tokenizer.response_template = {"start_anchor": "<turn>assistant\n", "fields": fields}
    parser = find_tool_parser("auto", ChatTemplate.of(tokenizer))
    parsed = parser.parse('CALL h {}</think>So.CALL f {"days": 3}CALL g {}', TOOLS, True)
    assert parsed == ("CALL h {}</think>So.", [call(days=3), call("g")])
    assert parser.parse(" No call. ", TOOLS, False) == (" No call. ", [])
    for text in ("CALL f {", 'CALL f {"a": NaN}', "CALL f " + "[" * 5000, "CALL f {}" * 10_000):
        assert outcomes(parser.parse(text, TOOLS, False)) == [BAD]


@pytest.mark.parametrize("setting", GOOD)
def test_calls_in_the_reasoning_are_text(setting):
    good = GOOD[setting]
    assert parse(setting, f"<think>{good}</think>\nSo.\n{good}\n") == (f"<think>{good}</think>\nSo.", [call(days=3)])
    assert parse(setting, f"{good}</think>{good}", starts_in_reasoning=True) == (f"{good}</think>", [call(days=3)])
    assert parse(setting, f"{good}\n", starts_in_reasoning=True) == (f"{good}\n", [])
    assert parse(setting, f" <think>{good}") == (f" <think>{good}", [])


@pytest.mark.parametrize(
    ("setting", "old", "new"),
    [
        *(
            (setting, old, new)
            for setting in ("hermes", "llama3_json")
            for old, new in [
                *(("3", value) for value in ("NaN", "-Infinity", "1e999", "9" * 5000, '"\\ud800"', '"3', "3,")),
                ("3", "[" * 2000 + "]" * 2000),
                ("}}", "}"),
                ('{"days": 3}', "[3]"),
                ('"f"', "7"),
                ('"name"', '"tool"'),
            ]
        ),
        *(
            (setting, "3", value)
            for setting in ("kimi_k2", "mistral", "olmo3")
            for value in ("NaN", "1e999", "9" * 5000, '"\\ud800"', '"3', "[" * 2000 + "]" * 2000, "1 + 2", "open(1)")
        ),
        ("glm45", "</arg_value>", ""),
        ("glm45", "</arg_key>", ""),
        ("glm45", "</tool_call>", ""),
        ("glm45", ">f", ">"),
        ("kimi_k2", "<|tool_call_end|>", ""),
        ("kimi_k2", "<|tool_call_begin|>f", ""),
        ("kimi_k2", '{"days": 3}', "[3]"),
        ("mistral", '"name"', '"tool"'),
        ("mistral", "}}", "}"),
        ("mistral", '[{"name": "f", "arguments": {"days": 3}}]', "f[ARGS]3"),
        ("olmo3", "days=", ""),
        ("olmo3", ")", ""),
        ("olmo3", "</function_calls>", ""),
        ("hermes", '"arguments"', '"with"'),
        ("hermes", "</tool_call>", ""),
        ("qwen3_xml", "</tool_call>", ""),
        ("qwen3_xml", "</parameter>", ""),
        ("qwen3_xml", "</function>", ""),
        ("qwen3_xml", "<function=f>", "f"),
    ],
    ids=lambda value: value[:12],
)
def test_a_malformed_call_stays_in_the_text_and_spares_its_neighbours(setting, old, new):
    good = GOOD[setting]
    bad = good.replace(old, new)
    parsed = parse(setting, good + bad + good)
    assert outcomes(parsed) == [call(days=3), BAD, call(days=3)]
    assert parsed.content == bad.strip()
    check_is_harmless(parsed)


@pytest.mark.parametrize(
    ("setting", "text", "expected"),
    [
        ("hermes", '<tool_call>{"name": "f", "arguments": "{\\"days\\": 3}"}</tool_call>', [call(days=3)]),
        ("hermes", '<tool_call>{"name": "f"}\n', [call()]),
        ("hermes", '<tool_call>{"name": "f", "argu', [BAD]),
        ("qwen3_xml", GOOD["qwen3_xml"].replace("\n3\n", "3.0"), [call(days=3)]),
        ("qwen3_xml", GOOD["qwen3_xml"].replace("\n3\n", "1 + 2"), [call(days="1 + 2")]),
        ("qwen3_xml", GOOD["qwen3_xml"].replace("days>\n3", "scale>\nNaN"), [call(scale="NaN")]),
        ("llama3_json", '{"name": "f"}; {"name": "g", "parameters": {}}', [call(), call("g")]),
        ("llama3_json", '[{"name": "f", "arguments": {}}, {"days": 3}, {"name": "f"}]', [call(), BAD, call()]),
        ("llama3_json", '{"name": "g", "parameters": {"a": "b}}; {"name": "f"}', [BAD, call()]),
        ("llama3_json", '<think>Hm.</think>\n{"name": "f"}', [call()]),
        ("llama3_json", "<|python_tag|>print(1)", [BAD]),
        ("glm45", "<tool_call>f<arg_key>zip</arg_key><arg_value>1</arg_value>", [call(zip="1")]),
        ("kimi_k2", "<|tool_call_begin|> functions.f:x <|tool_call_argument_begin|>{}", [BAD]),
        ("mistral", '[TOOL_CALLS] [{"name": "f", "id": "[INST]123"}, {"a": 1}, {"name": "f"}]', [call(), BAD, call()]),
        ("mistral", '[TOOL_CALLS][{"name": "f", "a, {"name": "g", "arguments": {}}]', [BAD, call("g")]),
        ("mistral", "[TOOL_CALLS]f[CALL_ID]abcDEF123[ARGS]{}", [{"id": "abcDEF123", **call()}]),
        ("mistral", "[THINK][TOOL_CALLS]g[ARGS]{}[/THINK][TOOL_CALLS]f[ARGS]{}", [call()]),
        ("olmo3", "<function_calls>\nf()\nf(1)\n  \ng(a=1,),  g()\n", [call(), BAD, call("g", a=1), call("g")]),
        ("olmo3", "<function_calls>f(a=1 2)\nf(a={b=1})\nf(a=1, 'b': 2)", [BAD, BAD, BAD]),
        ("harmony", "<|channel|>analysis<|message|>Use to=functions.g<|end|>" + HARMONY, [call(days=3)]),
        ("harmony", HARMONY + HARMONY.replace("3", "NaN") + HARMONY.replace("}", "}}"), [call(days=3), BAD, BAD]),
        ("harmony", "<|channel|>analysis to=python code<|message|>print(1)", [BAD]),
        ("harmony", "<|channel|>commentary to=functions.f", [BAD]),
        *(("llama3_json", text, []) for text in ('{"a": 1}', '{"name": "Ann", "age": 3}', "[1]", "{x}", "", "No.")),
    ],
)
def test_other_spellings_of_calls_and_answers(setting, text, expected):
    parsed = parse(setting, text)
    assert repr(outcomes(parsed)) == repr(expected)
    assert expected or parsed.content == text


def test_python_arguments_are_what_python_reads_and_what_json_reads():
    draw = random.Random(0)

    def value(depth):
        text = "".join(draw.choices(["a", "'", '"', "\\", "\n", "\0", "é", "🙂", "\U000e0001", ")", "=", "/"], k=5))
        if depth and draw.random() < 0.5:
            return draw.choice([[value(depth - 1), value(depth - 1)], {text: value(depth - 1)}, [], {}])
        return draw.choice([text, text, True, False, None, -12, 0.25, 1e-9, -3e22])

    for _ in range(200):
        arguments = {"a": value(2), "b_2": value(2)}
        for write in (repr, ascii, json.dumps):
            text = f"<function_calls>f({', '.join(f'{key}={write(entry)}' for key, entry in arguments.items())})"
            assert repr(parse("olmo3", text).calls) == repr([call(**arguments)]), text
    assert parse("olmo3", '<function_calls>f(a="""x\n"y" \\d""")').calls == [call(a='x\n"y" \\d')]


PIECES = [
    *("<arg_key>", "</arg_key><arg_value>", "</arg_value>", "[TOOL_CALLS]", "f[ARGS]", "<function_calls>", "f(a=", ")"),
    *("<|tool_call_begin|>", "f<|tool_call_argument_begin|>", "<|channel|>", " to=f", "<|message|>", "<|end|>", "'"),
    *("<tool_call>", "</tool_call>", "<think>", "</think>", "<|python_tag|>", "<function=f>", "</function>"),
    *("<parameter=hours>", "</parameter>", '{"name": "f", "parameters": ', '{"name": "f"', "NaN", "\\ud800"),
    *'{}[]"\\;, \n1',
]


@pytest.mark.parametrize("setting", [*GOOD, "harmony"])
def test_any_text_is_parsed_into_harmless_values(setting):
    generator = random.Random(0)
    for _ in range(1500):
        check_is_harmless(parse(setting, "".join(generator.choices([*PIECES, *GOOD.values(), HARMONY], k=12))))


@pytest.mark.parametrize(
    ("setting", "unit"),
    [
        ("hermes", "<tool_call>"),
        ("hermes", '<tool_call>{"a": "'),
        ("hermes", '<tool_call>{"\\"'),
        ("qwen3_xml", "<tool_call><function=f><parameter=hours>["),
        ("llama3_json", '{"name": "f", "parameters": {;'),
        ("llama3_json", "</think>{ "),
        ("glm45", "<tool_call>f<arg_key>a</arg_key><arg_value>"),
        ("kimi_k2", '<|tool_call_begin|>f<|tool_call_argument_begin|>{"'),
        ("mistral", '[TOOL_CALLS]f[ARGS]{"'),
        ("olmo3", '<function_calls>f(a="""\\"'),
        ("harmony", "<|channel|> to=f<|message|>{"),
    ],
)
def test_a_policy_that_repeats_itself_is_parsed_in_linear_time(setting, unit):
    def seconds(count):
        start = time.process_time()
        parse(setting, unit * count)
        return time.process_time() - start

    assert seconds(10_000) < 30 * seconds(1_000) + 0.2


USER_PARSERS = """
import sys

def calls(text):
    name, _, days = text.partition(" ")
    return [{"name": name, "arguments": {"days": float(days)}}] if days else None

def message(text):
    return {"content": "So.", "thinking": "Hm.", "tool_calls": [{"id": "1", "function": {"name": text}}]}

def exits(text): sys.exit(object())
def gives_a_set(text): return [{"name": "f", "arguments": {"days": {1}}}]
def gives_a_number(text): return 3
def needs_more(text, tools): ...
async def waits(text): ...
"""


def test_a_users_parser_is_checked_when_it_is_loaded_and_at_each_turn(tmp_path):
    file = tmp_path / "parsers.py"
    file.write_text(USER_PARSERS)
    assert parse(f"{file}:calls", "f 3").calls == [call(days=3.0)]
    assert parse(f"{file}:calls", "Hello") == ("Hello", [])
    assert parse(f"{file}:message", "f") == ("<think>\nHm.\n</think>\n\nSo.", [call()])
    assert parse(f"{file}:exits", "f").calls == [MalformedCall("SystemExit: <object object>")]
    for name, text in [("calls", "f x"), ("calls", "f nan"), ("gives_a_set", "f"), ("gives_a_number", "f")]:
        parsed = parse(f"{file}:{name}", text)
        assert (parsed.content, outcomes(parsed)) == (text, [BAD])
        check_is_harmless(parsed)
    for name, problem in [("needs_more", "text alone"), ("waits", "async"), ("missing", "has no function")]:
        with pytest.raises(UserError, match=rf"rollout\.tool_parser.*{problem}"):
            parse(f"{file}:{name}", "f")
