"""Random conversations under real chat templates: what is trained is what the model is asked to write when served."""

import json
import random
import re
from typing import NamedTuple

import pytest

from megarlhf import UserError
from tests.support.templates import FOLDER, Reader, byte_tokenizer, needs_trl, real_template, trained_spans

pytestmark = needs_trl

EOT_DEEPSEEK = "<\uff5cend\u2581of\u2581sentence\uff5c>"
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "look_up",
            "description": "Look a word up.",
            "parameters": {"type": "object", "properties": {"word": {"type": "string", "description": "The word."}}},
        },
    }
]


class Family(NamedTuple):
    """What a model's makers say of it, which its template alone does not."""

    ends: tuple[str, ...]  # the tokens at which it stops
    calls: int = 2  # in one turn
    reasoning_field: str = "reasoning_content"
    text_arguments: bool = False
    system: bool = True
    variables: dict = {}  # noqa: RUF012
    listed_as_eos: bool = False  # its ends are in its generation config; else we must find them
    call_id: str = "call00{}"


QWEN, LLAMA, GEMMA_4 = ("<|im_end|>",), ("<|eot_id|>",), ("<turn|>", "<|tool_response>")
GLM = Family(("<|user|>", "<|observation|>"), listed_as_eos=True)
FAMILIES = {
    **dict.fromkeys(["qwen2_5", "qwen3", "qwen3_coder", "qwen3_thinking_2507", "qwen3_5_think"], Family(QWEN)),
    **dict.fromkeys(["llama3", "llama3_1_v2"], Family(LLAMA, calls=0)),
    **dict.fromkeys(["llama3_1", "llama3_2"], Family(LLAMA, calls=1)),
    "deepseekv3": Family((EOT_DEEPSEEK,), text_arguments=True, listed_as_eos=True),
    "deepseekv3_v5": Family((EOT_DEEPSEEK,), text_arguments=True, variables={"thinking": True}),
    "deepseek_r1_distill": Family((EOT_DEEPSEEK,), calls=0),
    "gemma": Family(("<end_of_turn>",), calls=0, system=False),
    "gemma3": Family(("<end_of_turn>",), calls=0),
    "gemma4": Family(GEMMA_4),
    "gemma4_v10": Family(GEMMA_4, variables={"enable_thinking": True}),
    **dict.fromkeys(["glm4moe", "glm4_7", "glm5_1"], GLM),
    "gptoss": Family(("<|return|>", "<|call|>"), calls=1, reasoning_field="thinking"),
    **dict.fromkeys(["qwen3_vl", "qwen3_instruct_2507"], Family(QWEN)),
    "qwen2": Family(QWEN, calls=0),
    **dict.fromkeys(["mistral", "mistral_v2", "olmo3_think"], Family(("<eos>",), calls=0)),
    "mistral_v3": Family(("<eos>",), calls=0, system=False),
    **dict.fromkeys(["mistral_list", "mistral_medium_3_5"], Family(("<eos>",))),
    "olmo3_instruct": Family(("<eos>", "<|im_end|>"), listed_as_eos=True),
    "kimi_k2": Family(QWEN, call_id="functions.look_up:{}"),
}


def random_conversation(draw, family):
    """Messages as the model's own template wants them. Every text is unique, so that it can be looked for."""
    numbers = iter(range(100, 999))

    def text(kind):
        return f"{kind}{next(numbers)}{draw.choice(['', ' the end', ' é世', chr(10) * 2 + 'more', ' <b> a'])}"

    def answer(**fields):
        message = {"role": "assistant", **fields}
        if draw.random() < 0.5 and not (family.reasoning_field == "thinking" and fields["content"] and len(fields) > 1):
            message[family.reasoning_field] = text("thought")
        elif draw.random() < 0.3 and len(fields) == 1:
            message["content"] = f"<think>\n{text('thought')}\n</think>\n\n{message['content']}"
        return message

    messages = [{"role": "system", "content": text("rules")}] * (family.system and draw.random() < 0.5)
    for _ in range(draw.randint(1, 4)):
        messages.append({"role": "user", "content": text("question")})
        for _ in range(draw.choice([0, 0, 1, 2]) if family.calls else 0):
            calls = []
            for _ in range(draw.randint(1, family.calls)):
                arguments = {"word": f"argument{next(numbers)}"}
                function = {
                    "name": "look_up",
                    "arguments": json.dumps(arguments) if family.text_arguments else arguments,
                }
                calls.append({"id": family.call_id.format(next(numbers)), "type": "function", "function": function})
            messages.append(answer(content=draw.choice(["", text("remark")]), tool_calls=calls))
            messages += [{"role": "tool", "content": text("result"), "tool_call_id": call["id"]} for call in calls]
        messages.append(answer(content=text("answer")))
    return messages


def said_in(message):
    """The reasoning, text and arguments of one of the assistant's turns."""
    texts = message["content"].removeprefix("<think>\n").split("\n</think>\n\n")
    texts += [message[field] for field in ("reasoning_content", "thinking") if field in message]
    for call in message.get("tool_calls", []):
        arguments = call["function"]["arguments"]
        texts.append((json.loads(arguments) if isinstance(arguments, str) else arguments)["word"])
    return [text for text in texts if text]


def check_conversation(tokenizer, read, messages, tools, variables, ends):
    example = read(messages=messages, tools=tools)
    (response,) = example.group.responses
    end_ids = set(tokenizer.convert_tokens_to_ids(list(ends)))
    spans = {tuple(context): ids for context, ids in trained_spans(example.group.prompt, response, end_ids)}
    turns = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    assert len(spans) == len(turns) and sum(map(len, spans.values())) == response.num_trained

    for at in turns:
        served = tokenizer.apply_chat_template(messages[:at], tools=tools, add_generation_prompt=True, **variables)
        ids = spans[tuple(served["input_ids"])]
        written = tokenizer.decode(ids)
        assert [text for text in said_in(messages[at]) if written.count(text) != 1] == [], written
        assert not any(word in written for word in ("question", "result1", "rules")), written
        if end_ids:
            assert [token for token in ids if token in end_ids | {tokenizer.eos_token_id}] == ids[-1:], written

        if "tool_calls" in messages[at] and EOT_DEEPSEEK in ends:
            assert written.count("calls\u2581begin") == written.count("calls\u2581end") == 1, written

        # With the generation prompt's own tags, reasoning is opened once, closed once, and lies before the text.
        turn = tokenizer.decode(served["input_ids"][-12:]).rpartition("assistant")[2][-9:] + written
        if "<think>" in turn:
            assert turn.count("<think>") == turn.count("</think>") == 1, turn
            assert "thought" not in turn.partition("</think>")[2] and "answer" not in turn.partition("</think>")[0]


@pytest.mark.parametrize("name", FAMILIES)
def test_every_turn_is_trained_after_the_ids_that_it_is_served_with(name):
    family, tokenizer, draw = FAMILIES[name], byte_tokenizer(real_template(name)), random.Random(name)
    eos = family.ends if family.listed_as_eos else ()
    read = Reader(tokenizer, eos=eos, train_on="all", chat_template_kwargs=family.variables)
    for _ in range(8):
        messages = random_conversation(draw, family)
        check_conversation(tokenizer, read, messages, TOOLS if family.calls else None, family.variables, family.ends)


@pytest.mark.slow
def test_any_other_template_trains_or_is_refused_by_name():
    names = [file.stem for file in sorted(FOLDER.glob("*.jinja")) if not file.stem.endswith("_training")]
    trained = set()
    for name in names:
        tokenizer, draw = byte_tokenizer(real_template(name)), random.Random(name)
        for calls in (0, 0, 1):
            messages, tools = random_conversation(draw, Family((), calls, system=False)), TOOLS if calls else None
            try:
                example = Reader(tokenizer, train_on="all")(messages=messages, tools=tools)
            except UserError as error:
                assert "chat template" in str(error), name
                continue
            trained.add(name)
            spans = trained_spans(example.group.prompt, example.group.responses[0])
            written = "".join(tokenizer.decode(ids) for _, ids in spans)
            said = [text for message in messages if message["role"] == "assistant" for text in said_in(message)]
            assert [text for text in said if written.count(text) != 1] == [], name
    assert len(names) > 100 and len(trained) > 0.75 * len(names), sorted(set(names) - trained)


CALL = {"type": "function", "function": {"name": "look_up", "arguments": {"word": "a"}}}


@pytest.mark.parametrize(
    ("name", "turn", "tools", "refusal"),
    [
        ("gemma3", {"tool_calls": [CALL]}, None, "leaves out tool call 1 of message 2"),
        ("gemma3", {}, TOOLS, "leaves out the row's tools"),
        ("gptoss", {"tool_calls": [CALL, CALL]}, TOOLS, "leaves out tool call 2 of message 2"),
        ("llama3_1", {"tool_calls": [CALL, CALL]}, TOOLS, "refuses this conversation.*single tool-call"),
        ("qwen3_5_nothink", {"reasoning_content": "Hm."}, None, "tells the model not to reason.*enable_thinking"),
    ],
)
def test_a_turn_that_a_template_cannot_write_is_refused(name, turn, tools, refusal):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello", **turn}]
    with pytest.raises(UserError, match=refusal):
        Reader(byte_tokenizer(real_template(name)))(messages=messages, tools=tools)


@pytest.mark.parametrize(
    ("name", "turn", "expected"),
    [
        ("gptoss", {"content": "Cut at </think> tags."}, "<|channel|>final<|message|>Cut at </think> tags.<|return|>"),
        ("qwen3", {"content": "<think>Cut o"}, "<think>Cut o<|im_end|>"),
        ("gemma4", {"content": "<think>Hm.</think>4"}, "<|channel>thought\nHm.\n<channel|>\n\n4<turn|>"),
        ("llama3_1", {"content": "", "thinking": "word", "tool_calls": [CALL]}, "<think>\nword\n</think>\n\n{"),
    ],
)
def test_text_that_only_looks_like_reasoning_and_reasoning_that_is_easily_missed(name, turn, expected):
    tokenizer = byte_tokenizer(real_template(name))
    (response,) = Reader(tokenizer)(prompt="Hi", response={"role": "assistant", **turn}).group.responses
    assert tokenizer.decode(response.tokens).startswith(expected)


@pytest.mark.parametrize(
    ("name", "pattern", "ids"),
    [
        ("mistral_list", r'id": "(.*?)"', ["call00001", "abcDEF123", "call00003"]),
        ("kimi_k2", r"(?:call_begin\|>|Return of )([^<\n]*)", [f"functions.look_up:{index}" for index in range(3)]),
    ],
)
def test_calls_get_the_ids_that_a_template_needs_and_results_keep_their_calls(name, pattern, ids):
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "tool_calls": [CALL | {"id": "call_from_openai"}, CALL | {"id": "abcDEF123"}]},
        {"role": "tool", "content": "second", "tool_call_id": "abcDEF123"},
        {"role": "tool", "content": "first", "tool_call_id": "call_from_openai"},
        {"role": "assistant", "tool_calls": [CALL]},
        {"role": "tool", "content": "third"},
        {"role": "assistant", "content": "Done"},
    ]
    tokenizer = byte_tokenizer(real_template(name))
    group = Reader(tokenizer, train_on="all")(messages=messages, tools=TOOLS).group
    text = tokenizer.decode([*group.prompt, *group.responses[0].trunk])
    assert re.findall(pattern, text) == [ids[index] for index in (0, 1, 1, 0, 2, 2)]


def test_a_system_message_that_a_template_refuses_or_drops_is_never_lost_in_silence():
    row = {"prompt": [{"role": "system", "content": "Rules"}, {"role": "user", "content": "Hi"}]}
    row |= {"chosen": "Yes", "rejected": "No"}
    for name in ("gemma", "mistral_v3"):
        with pytest.raises(UserError, match="no system role: move that text"):
            Reader(byte_tokenizer(real_template(name)), task="dpo")(**row)
    tokenizer = byte_tokenizer(real_template("mistral_list"))
    dpo, reward_model = Reader(tokenizer, task="dpo"), Reader(tokenizer, task="reward_model")
    assert tokenizer.decode(dpo(**row).group.prompt) == "<bos>[INST]Rules\n\nHi[/INST]" and not dpo.said()
    assert "Rules" not in tokenizer.decode(reward_model(**row).group.prompt)
    assert "leaves out the system message" in reward_model.said()


def test_hermes_rows_get_their_tools_and_their_tags_once():
    tokenizer = byte_tokenizer(real_template("qwen2_5"))
    texts = (
        f"<tools>{TOOLS}</tools>",
        "Hi",
        "<tool_call>\n{}\n</tool_call>",
        "<tool_response>\n1\n</tool_response>",
        "Yo",
    )
    turns = [
        {"from": name, "value": text}
        for name, text in zip(("system", "human", "gpt", "tool", "gpt"), texts, strict=True)
    ]
    read = Reader(tokenizer)
    prompt = tokenizer.decode(read(conversations=turns, tools=json.dumps(TOOLS)).group.prompt)
    assert prompt.count("look_up") == prompt.count("<tool_response>") == 1 and "already lists" in read.said()


def test_one_sequence_serves_where_the_template_only_appends():
    messages = [{"role": role, "content": f"{role} {turn}"} for turn in range(8) for role in ("user", "assistant")]
    lengths = {}
    for name in ("qwen2_5", "qwen3"):
        tokenizer = byte_tokenizer(real_template(name))
        example = Reader(tokenizer, train_on="all")(messages=messages)
        (response,) = example.group.responses
        assert [*example.group.prompt, *response.trunk] == tokenizer.apply_chat_template(messages)["input_ids"][:-1]
        lengths[name] = len(response.branches), len(response) / len(response.trunk)
    assert lengths["qwen2_5"] == (0, 1)
    assert lengths["qwen3"][0] == 7 and lengths["qwen3"][1] < 2  # each earlier turn had an empty think block when new


def test_enable_thinking_for_the_run_and_for_a_row():
    tokenizer = byte_tokenizer(real_template("qwen3"))
    read = Reader(tokenizer, chat_template_kwargs={"enable_thinking": False})

    def texts(**columns):
        group = read(prompt="Hi", response="Hello", **columns).group
        return tokenizer.decode(group.prompt).partition("assistant\n")[2], tokenizer.decode(group.responses[0].tokens)

    assert texts() == ("<think>\n\n</think>\n\n", "Hello<|im_end|>")
    thinking = "", "<think>\n\n</think>\n\nHello<|im_end|>"
    assert texts(enable_thinking="TRUE") == texts(chat_template_kwargs='{"enable_thinking": true}') == thinking
    assert read.said() == ""
    texts(chat_template_kwargs={"enable_thinkin": True})
    assert "row 4: the chat template does not read 'enable_thinkin'" in read.said()
    with pytest.raises(UserError, match="cannot set 'chat_template'"):
        texts(chat_template_kwargs={"chat_template": "x"})
