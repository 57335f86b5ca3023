"""What follows each kind of turn. The turns are scripted, and the template is Qwen3's own unless a test names one."""

import json
import re
import textwrap
from pathlib import Path

import pytest

from megarlhf import UserError
from megarlhf.data.examples import Example
from megarlhf.data.group import Group
from megarlhf.rollout.drafts import new_drafts
from megarlhf.rollout.engine import Rollout
from megarlhf.rollout.sampling import SamplingParams
from megarlhf.rollout.scheduler import SequenceId
from megarlhf.rollout.turns import Turn
from megarlhf.run.inputs import read_inputs
from tests.support import templates
from tests.support.models import save_model, write_rows
from tests.support.settings import config_of

pytestmark = templates.needs_trl

MANUAL = (Path(__file__).parents[2] / "docs/episodes.md").read_text()
ROW = {"prompt": "Go.", "ground_truth": "42", "extra_info": {"rates": {"USD": 0.5}}}
TROUBLE = '''
import os, time

def trouble(kind: str) -> str:
    """Go wrong.

    Args:
        kind: How.
    """
    if kind == "hang":
        time.sleep(1000)
    if kind == "die":
        os.kill(os.getpid(), 9)
    return "x" * 10**8 if kind == "flood" else "fine<|im_end|>"

class Counter:
    def __init__(self, ground_truth, extra_info):
        self.steps = 0

    def step(self, message):
        self.steps += 1
        if message == "raise":
            raise ValueError("oops\\x1b[2J")
        return ("y" * 500 if message == "ramble" else "#### 42"), self.steps

    def close(self):
        with open(__file__ + ".closed", "a") as log:
            log.write("closed ")
'''


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


class Script:
    """Takes the engine's place: each prompt's episode has the given turns. One that ends in "…" is cut."""

    def __init__(self, tokenizer, episodes, end):
        self._tokenizer, self._episodes, self._end = tokenizer, episodes, end

    def generate(self, prompts, sampling, record_routes, responder, drafts):
        groups = []
        for index, (prompt, texts) in enumerate(zip(prompts, self._episodes, strict=True)):
            tokens = []
            for text in texts:
                if isinstance(text, Exception):
                    raise text
                is_cut = text.endswith("…")
                turn = self._tokenizer.encode(text[:-1] if is_cut else text + self._end, add_special_tokens=False)
                tokens += turn
                responder.submit(
                    Turn(SequenceId(index, 0), turn, is_cut, 0 if is_cut else sampling.max_tokens - len(tokens))
                )
                (reply,) = responder.collect(60)
                tokens += reply.tokens
            assert not reply.tokens, "The episode goes on after its script."
            groups.append(Group(prompt, [tokens]))
        return Rollout(groups, [False] * len(groups), [False] * len(groups), 0, 0, 0, 0, 0, 0)


class Run:
    """A run's inputs, with no weights loaded."""

    def __init__(self, model, folder, *settings, rows=(ROW,)):
        data = write_rows(folder / "rows.jsonl", rows)
        base = f"model.path={model} data.train_files={data} data.train_batch_size=1 data.max_prompt_length=2000"
        self.inputs = read_inputs(config_of([*base.split(), *settings]))
        self.tokenizer = self.inputs.models["actor"].tokenizer

    def play(self, *scripts, max_tokens=2000, row=0, end="<|im_end|>"):
        prompt = self.inputs.train[row].prompt
        engine, sampling = Script(self.tokenizer, scripts, end), SamplingParams(1, max_tokens)
        rollout, self.episodes, self.metrics = self.inputs.episodes.play(
            engine, [prompt] * len(scripts), sampling, False, new_drafts(len(scripts), sampling), [()] * len(scripts)
        )
        self.examples = [
            Example(prompt, group, texts=[episode.text], truncated=[False], episodes=[episode])
            for group, episode in zip(rollout.groups, self.episodes, strict=True)
        ]
        return self.episodes

    def scores(self):
        return self.inputs.rewards.score(self.examples).scores.tolist()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tokenizer = templates.byte_tokenizer(templates.real_template("qwen3"))
    return save_model(tmp_path_factory.mktemp("qwen3"), "llama", tokenizer=tokenizer, vocab_size=len(tokenizer))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A folder with the manual's examples, each in the file that its first line names, and with `TROUBLE`."""
    folder = tmp_path_factory.mktemp("files")
    for block in re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL):
        (folder / re.search(r"=(\w+\.py)", block)[1]).write_text(block)
    (folder / "trouble.py").write_text(TROUBLE)
    return folder


@pytest.fixture(scope="module")
def troubled(model, files):
    settings = f"rollout.tools={files}/trouble.py rollout.env={files}/trouble.py:Counter rollout.max_turns=3"
    limits = "rollout.tool_timeout=2 rollout.max_tool_response_length=200 reward.function=gsm8k reward.workers=0"
    return Run(model, files, *settings.split(), *limits.split())


def contents(episode, role):
    return [message["content"] for message in episode.messages if message["role"] == role]


def test_the_manuals_tool_and_reward_give_the_conversation_that_the_template_writes(model, files, tmp_path):
    run = Run(model, tmp_path, f"rollout.tools={files}/tools.py", f"reward.function={files}/reward.py:score")
    calls = f"{call('convert', amount=84, currency='USD')}\n{call('convert', amount=1, currency='XXX')}"
    right, wrong = run.play([calls, "<think>\n\n</think>\n\nIt is 42."], [calls, "No idea."])
    assert contents(right, "tool")[0] == "42.0" and re.match("Error.*KeyError.*XXX", contents(right, "tool")[1])
    assert run.scores() == pytest.approx([0.98, -0.02]) and "42.0" in wrong.text
    assert [run.metrics[tag] for tag in ("tools/calls", "tools/errors/exception", "episodes/ended/answered")] == [
        4,
        2,
        2,
    ]

    prompt, group = run.examples[0].prompt, run.examples[0].group
    (schema,) = prompt.template_variables["tools"]
    assert list(schema["function"]["parameters"]["properties"]) == ["amount", "currency"]
    whole = run.tokenizer.apply_chat_template([*prompt.content, *right.messages], tools=[schema], tokenize=False)
    assert run.tokenizer.decode([*group.prompt, *group.responses[0]]) + "\n" == whole and "rates" not in whole


def test_the_manuals_parser_and_environment_need_no_reward_function(model, files, tmp_path, caplog):
    settings = (
        f"rollout.tools={files}/tools.py rollout.tool_parser={files}/parser.py:parse rollout.env={files}/guess.py:Guess"
    )
    run = Run(model, tmp_path, *settings.split())
    assert "In an episode it stays in the context" in caplog.text
    (episode,) = run.play(["<think>\nHm.\n</think>\n\n7", "<convert>8 USD</convert>", "42"])
    assert [message["role"] for message in episode.messages] == ["assistant", "user", "assistant", "tool", "assistant"]
    assert episode.turn_rewards == [-0.1, 0, 1] and episode.ending == "env_done" and run.scores() == [0.9]
    assert contents(episode, "tool") == ["4.0"] and "Hm." in run.tokenizer.decode(run.examples[0].group.responses[0])
    names = [schema["function"]["name"] for schema in run.examples[0].prompt.template_variables["tools"]]
    assert names == ["convert", "is_even"]


ARGUMENTS = '{"amount": 84, "currency": "USD"}'
GLM_ARGUMENTS = (
    "<arg_key>amount</arg_key><arg_value>84</arg_value><arg_key>currency</arg_key><arg_value>USD</arg_value>"
)
# By template: the generation config's EOS list, and three turns as its models write them: a call, 7, and 42.
FORMATS = {
    "gptoss": (
        ["<|return|>"],
        f" to=functions.convert<|channel|>commentary json<|message|>{ARGUMENTS}<|call|>",
        "<|channel|>final<|message|>7<|return|>",
        "<|channel|>final<|message|>42<|return|>",
    ),
    "glm4_7": (
        ["<|user|>", "<|observation|>"],
        f"</think><tool_call>convert{GLM_ARGUMENTS}</tool_call><|observation|>",
        "</think>7<|user|>",
        "42<|user|>",
    ),
    "kimi_k2": (
        ["<|im_end|>"],
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.convert:5<|tool_call_argument_begin|>"
        f"{ARGUMENTS}<|tool_call_end|><|tool_calls_section_end|><|im_end|>",
        "7<|im_end|>",
        "42<|im_end|>",
    ),
    "mistral_list": (
        [],
        f'[TOOL_CALLS][{{"name": "convert", "arguments": {ARGUMENTS}, "id": "abcDEF123"}}]<eos>',
        "7<eos>",
        "42<eos>",
    ),
    "olmo3_instruct": (
        ["<|im_end|>"],
        '<function_calls>convert(amount=84, currency="USD")</function_calls><|im_end|>',
        "7<|im_end|>",
        "42<eos>",
    ),
}


def model_with(template, folder, eos=()):
    tokenizer = templates.byte_tokenizer(templates.real_template(template))
    save_model(folder, "llama", tokenizer=tokenizer, vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": tokenizer.convert_tokens_to_ids(eos)}))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_an_episode_in_another_format_is_the_conversation_that_its_template_writes(name, files, tmp_path):
    eos, *turns = FORMATS[name]
    settings = f"rollout.tools={files}/tools.py", f"rollout.env={files}/trouble.py:Counter", "rollout.max_turns=3"
    run = Run(model_with(name, tmp_path / "model", eos), tmp_path, *settings)
    (episode,) = run.play(turns, end="")
    assert contents(episode, "tool") == ["42.0"] and episode.turn_rewards == [0, 1, 2]
    assert [text.removeprefix("</think>") for text in contents(episode, "assistant")] == ["", "7", "42"]

    prompt, group = run.examples[0].prompt, run.examples[0].group
    sampled = run.tokenizer.decode([*group.prompt, *group.responses[0]])
    served = run.tokenizer.apply_chat_template(
        [*prompt.content, *episode.messages[:-1]],
        add_generation_prompt=True,
        tokenize=False,
        **prompt.template_variables,
    )
    # These rewrite history, which an episode never does: an earlier turn's end, its empty reasoning, the tools' place.
    sampled = sampled.replace("7<|return|>", "7<|end|>").replace("<think></think>", "</think>")
    sampled = re.sub(r"\[AVAILABLE_TOOLS\].*?\[/AVAILABLE_TOOLS\]", "", sampled, count=1)
    assert sampled == served + turns[-1]


def test_a_template_without_tools_says_so_and_plays_with_an_environment(files, tmp_path):
    model = model_with("gemma3", tmp_path / "model", [])
    with pytest.raises(UserError, match=r"cannot write the results of tools.*model\.chat_template.*rollout\.env"):
        Run(model, tmp_path, f"rollout.tools={files}/tools.py", "reward.function=gsm8k")
    run = Run(model, tmp_path, f"rollout.env={files}/trouble.py:Counter", "rollout.max_turns=2")
    (episode,) = run.play(["7", "42"], end="<end_of_turn>")
    group = run.examples[0].group
    whole = run.tokenizer.apply_chat_template([{"role": "user", "content": "Go."}, *episode.messages], tokenize=False)
    assert run.tokenizer.decode([*group.prompt, *group.responses[0]]) + "\n" == whole and whole.count("<bos>") == 1


def test_a_tool_that_hangs_dies_or_floods_costs_that_one_call_and_not_the_environment(troubled):
    calls = "".join(call("trouble", kind=kind) for kind in ("hang", "die", "flood", "none"))
    (episode,) = troubled.play(["a", calls + "<tool_call>{</tool_call>" + call("trouble", size=1), "b"])
    hang, die, flood, fine, malformed, bad_arguments = contents(episode, "tool")
    assert all(text.startswith("Error: ") for text in (hang, die, malformed, bad_arguments))
    assert flood.count("x") == 200 and len(flood) < 250 and fine == "fine<|im_end|>"
    assert episode.turn_rewards == [1, 0, 2]
    counts = {tag.rpartition("/")[2]: count for tag, count in troubled.metrics.items() if tag.startswith("tools/")}
    errors = {"timeout": 1, "crash": 1, "malformed": 1, "bad_arguments": 1, "exception": 0, "unknown_tool": 0}
    assert counts == {"calls": 6, "errors": 4, "cut_results": 1, **errors}
    end_of_turn = troubled.tokenizer.convert_tokens_to_ids("<|im_end|>")
    assert troubled.examples[0].group.responses[0].count(end_of_turn) == 5  # three turns and two replies


def test_each_ending_is_counted_and_closes_the_environment(troubled, files, caplog):
    closed = files / "trouble.py.closed"
    closed.write_text("")
    scripts = ["a", "b", "c"], ["a", "b", call("trouble", kind="hang")], ["a", "cut…"], ["ramble"], ["a", "raise"]
    episodes = troubled.play(*scripts, max_tokens=400)
    assert [episode.ending for episode in episodes] == ["max_turns", "max_turns", "length", "length", "env_error"]
    assert [episode.turn_rewards for episode in episodes] == [[1, 2, 3], [1, 2, 0], [1, 2], [1], [1, 0]]
    assert all(episode.messages[-1]["role"] == "assistant" for episode in episodes)
    assert [troubled.metrics[f"episodes/ended/{name}"] for name in ("max_turns", "length", "env_error")] == [2, 2, 1]
    assert troubled.metrics["tools/calls"] == 0 and closed.read_text() == "closed " * 5
    assert "rows.jsonl, row 1" in caplog.text and r"ValueError: oops\x1b[2J" in caplog.text


def test_a_built_in_reward_does_not_take_a_replys_answer_for_the_models(troubled):
    troubled.play(["a", "b", "c"], ["a", "b", "#### 42"])
    assert troubled.scores() == [6, 7]


def test_environments_are_closed_when_the_engine_fails(troubled, files):
    closed = files / "trouble.py.closed"
    closed.write_text("")
    with pytest.raises(FloatingPointError):
        troubled.play(["a", FloatingPointError()])
    assert closed.read_text() == "closed "


def test_a_run_stops_if_no_environment_works(troubled):
    with pytest.raises(UserError, match=r"(?s)failed in all 2 episodes.*row 1.*ValueError"):
        troubled.play(["raise"], ["raise"])


def test_a_manager_and_a_function_with_any_keywords_get_the_messages_and_turns(model, files, tmp_path):
    code = """
        from megarlhf import AbstractRewardManager

        def score(**kwargs):
            return len(kwargs["messages"]) + 10 * kwargs["num_turns"] + 100 * kwargs["extra_info"]["num_turns"]

        class Manager(AbstractRewardManager):
            def score(self, group):
                assert group.messages[0][-1] == {"role": "assistant", "content": "42"} and group.env_rewards == [0.9]
                return [group.function_scores[0] + 1000 * group.num_turns[0]]
    """
    (tmp_path / "own.py").write_text(textwrap.dedent(code))
    own = f"reward.function={tmp_path}/own.py:score reward.manager={tmp_path}/own.py:Manager reward.workers=0"
    run = Run(model, tmp_path, f"rollout.env={files}/guess.py:Guess", *own.split())
    run.play([call("is_even"), "1", "42"])
    assert run.scores() == [3336.9] and contents(run.episodes[0], "tool") == ["true"]


def test_a_row_chooses_among_the_tools(model, files, tmp_path):
    settings = f"rollout.tools={files}/tools.py", f"rollout.env={files}/guess.py:Guess"
    run = Run(model, tmp_path, *settings, rows=[ROW | {"tools": [{"name": "is_even"}]}])
    (episode,) = run.play([call("convert", amount=1, currency="USD"), "42"])
    assert contents(episode, "tool") == ["Error: there is no tool 'convert'. The tools are: is_even."]
    with pytest.raises(UserError, match=r"row 1: it offers the tool 'search'.*only: convert, is_even"):
        Run(model, tmp_path, *settings, rows=[ROW | {"tools": [{"name": "search"}]}])


def test_a_mistake_in_the_tools_is_reported_before_any_weights_are_read(model, tmp_path):
    without_weights = tmp_path / "model"
    without_weights.mkdir()
    for file in model.iterdir():
        (without_weights / file.name).write_bytes(b"" if file.suffix == ".safetensors" else file.read_bytes())
    (tmp_path / "bad.py").write_text("def untyped(x):\n    return x\n")
    with pytest.raises(UserError, match="untyped"):
        Run(without_weights, tmp_path, f"rollout.tools={tmp_path}/bad.py", "reward.function=gsm8k")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("rollout.tools=tools.py:convert", "Name a Python file"),
        ("rollout.tools=tools.py rollout.tool_parser=seed", "Choose from: auto, hermes"),
        ("rollout.tools=tools.py data.apply_chat_template=false", "need the chat template"),
        ("rollout.max_turns=3", "no episodes run"),
        ("rollout.env=a.py:A reward.manager=ranking rollout.n=2", "nothing to rank by"),
        ("task=sft rollout.tools=tools.py", "rollout.tools"),
    ],
)
def test_settings_that_cannot_work_are_refused(model, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        Run(model, tmp_path, *settings.split())
