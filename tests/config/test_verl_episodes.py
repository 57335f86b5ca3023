"""verl's multi-turn keys: what they become, the way out of each refusal, and the manual's ports of verl's tools."""

import ast
import asyncio
import re
from types import SimpleNamespace

import pytest
import yaml

from megarlhf import UserError
from megarlhf.config.load import load_config
from megarlhf.config.verl.translate import translate
from megarlhf.episodes.workers import Workers
from tests.support.launch import ROOT
from tests.support.verl import FOLDERS, config_folder

M = "actor_rollout_ref.rollout.multi_turn"
AGENT = "actor_rollout_ref.rollout.agent"
BASE = ["actor_rollout_ref.model.path=m", "data.train_files=a.jsonl"]
FUNCTIONS = f"{M}.function_tool_path=t.py"


def translated(overrides, source=None, config_dir=None):
    """Return the rollout's settings, and the report."""
    translation = translate(source, [*BASE, *overrides.split()], config_dir)
    return load_config(translation.overrides, config_dir).rollout, "\n".join(translation.report_lines())


def label_of(override, report):
    return re.search(rf"^([a-z ]+): {override.partition('=')[0]}=", report, re.M)[1]


@pytest.mark.slow
def test_what_is_left_out_takes_verls_default_or_is_said_to_differ():
    file = str(config_folder() / "_generated_ppo_trainer.yaml")
    whole, whole_report = translated(f"{AGENT}.default_agent_loop=tool_agent {FUNCTIONS}", file)
    bare, bare_report = translated(FUNCTIONS)
    for name in ("tools", "env", "max_turns", "tool_parser", "max_tool_response_length"):
        assert getattr(bare, name) == getattr(whole, name), name
    assert bare.tools == "t.py" and label_of(f"{M}.max_parallel_calls", whole_report) == "differs"
    assert "only a turn's first call" in bare_report and "num_turns counts" in bare_report


def turns_in_verl(max_assistant_turns, max_user_turns):
    """Count the turns of a model that always calls a tool, by the conditions that end verl's own loop."""
    config_folder()
    source = (FOLDERS["0.9"] / "verl/experimental/agent_loop/tool_agent_loop.py").read_text()
    conditions = [ast.unparse(node.test) for node in ast.walk(ast.parse(source)) if isinstance(node, ast.If)]
    limits = [condition for condition in conditions if "_turns >=" in condition]
    loop = SimpleNamespace(max_assistant_turns=max_assistant_turns, max_user_turns=max_user_turns)
    for turn in range(1, 20):
        state = SimpleNamespace(assistant_turns=turn, user_turns=turn - 1)
        if any(eval(limit, {"self": loop, "agent_data": state}) for limit in limits):
            return turn
    return None


@pytest.mark.parametrize(("assistant", "user"), [(5, 0), (0, 2), (3, 3), (5, 1), (0, 0)])
def test_an_episode_has_as_many_turns_as_in_verl(assistant, user):
    rollout, _ = translated(f"{FUNCTIONS} {M}.max_assistant_turns={assistant} {M}.max_user_turns={user}")
    assert rollout.max_turns == turns_in_verl(assistant, user)


@pytest.mark.parametrize(
    ("override", "way_out", "label"),
    [
        (f"{M}.enable=True", "rollout.tools=p.py", "not needed"),
        (f"{M}.tool_config_path=t.yaml", "rollout.tools=p.py", "differs"),
        (f"{M}.tool_config_path=t.yaml {M}.enable=True", "rollout.env=p.py:Env", "differs"),
        (f"{M}.interaction_config_path=i.yaml rollout.tools=p.py", "rollout.env=p.py:Env", "differs"),
        (f"{AGENT}.default_agent_loop=react {AGENT}.agent_loop_config_path=a.yaml", "rollout.env=p.py:Env", "differs"),
        (f"{M}.format=seed {FUNCTIONS}", "rollout.tool_parser=p.py:parse", "not needed"),
    ],
)
def test_a_refusal_names_the_key_that_finishes_the_translation(override, way_out, label):
    setting, _, value = way_out.partition("=")
    with pytest.raises(UserError, match=rf" {override.partition('=')[0]}: .*{setting}"):
        translated(override)
    rollout, report = translated(f"{override} {way_out} {M}.max_assistant_turns=3")
    assert (getattr(rollout, setting.removeprefix("rollout.")), rollout.max_turns) == (value, 3)
    assert label_of(override, report) == label


@pytest.mark.parametrize(("name", "parser"), [("gpt-oss", "harmony"), ("glm", "glm45"), ("kimi", "kimi_k2")])
def test_verls_names_of_call_formats_are_translated(name, parser):
    assert translated(f"{FUNCTIONS} {M}.format={name}")[0].tool_parser == parser


def test_what_would_change_an_episode_is_never_passed_over():
    differing = f"{M}.max_parallel_calls=4 {M}.tool_response_truncate_side=left data.function_tool_path=other.py"
    differing += f" {AGENT}.default_agent_loop=single_turn_agent"
    rollout, report = translated(f"{FUNCTIONS} {M}.format=qwen3_coder {M}.max_tool_response_length=99 {differing}")
    assert (rollout.tool_parser, rollout.max_tool_response_length) == ("qwen3_xml", 99)
    assert {label_of(override, report) for override in differing.split()} == {"differs"}
    for override in (f"{M}.use_inference_chat_template=True", f"{M}.max_turns=3", f"{M}.max_assistant_turns=many"):
        with pytest.raises(UserError, match=f" {override.partition('=')[0]}: "):
            translated(f"{FUNCTIONS} {override}")


def test_tools_that_are_switched_off_stay_off_and_the_report_says_when_verl_would_use_them():
    rollout, report = translated(f"{M}.enable=False {FUNCTIONS} {M}.tool_config_path=t.yaml {M}.max_assistant_turns=3")
    assert not rollout.has_episodes and report.count("agent_name is tool_agent") == 2 and "Unlike" not in report


def test_verls_limits_apply_to_the_tools_of_an_experiment(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text(
        "# @package _global_\nrollout: {tools: p.py, tool_parser: qwen3_xml}"
    )
    rollout, _ = translated(f"+experiment=mine {M}.enable=True {M}.max_user_turns=2", config_dir=str(tmp_path))
    assert (rollout.tools, rollout.tool_parser, rollout.max_turns) == ("p.py", "qwen3_xml", 3)


@pytest.mark.slow
def test_the_manuals_ports_run(tmp_path):
    manual = (ROOT / "docs/verl.md").read_text()
    code = dict(re.findall(r"```python\n# (\w+\.py)\n(.*?)```", manual, re.S))
    assert list(code) == ["words.py", "stock.py", "quiz.py"]
    (file := tmp_path / "ports.py").write_text("\n".join(code.values()))
    rollout, _ = translated(f"{M}.function_tool_path={file} {M}.tool_config_path=tools.yaml rollout.env={file}:Quiz")
    create_kwargs = {"check_stock": {"shelf": ["fig", "pear", "fig"]}, "hint": {"cost": 0.25}}
    extra_info = {"tools_kwargs": {name: {"create_kwargs": kwargs} for name, kwargs in create_kwargs.items()}}

    async def play(episode):
        calls = {"count_words": {"text": "a b c"}, "check_stock": {"item": "fig"}, "hint": {}}
        results = [(await episode.call_tool(name, arguments)).text for name, arguments in calls.items()]
        steps = [tuple(await episode.step(answer)) for answer in ("41", "42")]
        await episode.close()
        return results, steps

    workers = Workers(rollout)
    try:
        schemas = workers.tool_schemas(42, extra_info)
        results, steps = asyncio.run(play(workers.for_episode(42, extra_info, 0, schemas)))
    finally:
        workers.close()
    assert results == ["3", "2 in stock", "4"] and steps == [("That is wrong. Try again.", -0.25), (None, 1)]
    (verls_tool,) = yaml.safe_load(re.search(r"```yaml\n(tools:.*?)```", manual, re.S)[1])["tools"]
    (ported,) = (schema for schema in schemas if schema["function"]["name"] == "check_stock")
    assert ported == verls_tool["tool_schema"]
