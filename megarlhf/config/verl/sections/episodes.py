"""verl's `rollout.multi_turn` and `rollout.agent`: tools, interactions and agent loops, which become episodes.

The rules follow `ToolAgentLoop` of verl 0.9.1 and 0.6.1. verl 0.6 also has a loop inside its SGLang rollout, and a rule
says where that one reads a key differently.
"""

from typing import Any

from megarlhf.config.verl.rules import (
    IS_NULL,
    LOGGING_ONLY,
    ROLLOUT,
    Differs,
    GivenKeys,
    KeyOutcome,
    KeyRule,
    PartOf,
    Refused,
    TableEntries,
    Translated,
    Unneeded,
    accepts_only,
    differs,
    first_given,
    maps_to,
    read_flag,
    unneeded,
    when,
)
from megarlhf.config.verl.sections.reward import FUNCTION_SECTIONS

MULTI_TURN = f"{ROLLOUT}.multi_turn"
FUNCTION_TOOL_PATH = f"{MULTI_TURN}.function_tool_path"
# Our settings that turn episodes on. With these, a user names the port of what cannot be translated.
EPISODE_SWITCHES = ("rollout.tools", "rollout.env")
VERL_DEFAULTS = {f"{MULTI_TURN}.max_tool_response_length": 256, f"{MULTI_TURN}.format": "hermes"}

_AGENT_LOOP = f"{ROLLOUT}.agent.default_agent_loop"
_VERL_PATHS = (FUNCTION_TOOL_PATH, f"{MULTI_TURN}.tool_config_path", f"{MULTI_TURN}.interaction_config_path")
_PARSER_BY_FORMAT = {
    "hermes": "hermes",
    "qwen3_coder": "qwen3_xml",
    "llama3_json": "llama3_json",
    "gpt-oss": "harmony",
    "glm": "glm45",
    "kimi": "kimi_k2",
}
_SEE_THE_MANUAL = "as docs/verl.md shows"
_EVERY_ROW = "every row is an episode with all the tools, whatever its agent_name or extra_info.tool_selection"


def entries() -> TableEntries:
    """Yield the rules for the keys that choose the tools, the interaction and the agent loop, and for their limits."""
    yield f"{MULTI_TURN}: enable", _enable
    yield f"{MULTI_TURN}: function_tool_path", _unless_switched_off(_function_tools)
    yield f"{MULTI_TURN}: tool_config_path", _unless_switched_off(_tool_classes)
    yield f"{MULTI_TURN}: interaction_config_path", _unless_switched_off(_interaction)
    yield f"{ROLLOUT}.agent: default_agent_loop", _agent_loop
    yield f"{ROLLOUT}.agent: agent_loop_config_path", _custom_agent_loop
    for leaf in ("tool_config_path", "function_tool_path"):
        yield f"data: {leaf}", _schemas_for_prompt_length(f"{MULTI_TURN}.{leaf}")
    yield "data: need_tools_kwargs", LOGGING_ONLY
    yield f"{MULTI_TURN}: tokenization_sanity_check_mode", LOGGING_ONLY
    yield f"{MULTI_TURN}: num_repeat_rollouts", unneeded("verl does not read it")

    rules = {
        "max_assistant_turns max_user_turns": _turn_limit,
        "max_parallel_calls": differs(
            "every call of a turn runs, one after another; verl runs this many at once, and drops the rest"
        ),
        "max_tool_response_length": maps_to("rollout.max_tool_response_length"),
        "tool_response_truncate_side": differs(
            "a long result always loses its middle; to keep one end, cut the result in the tool", "middle"
        ),
        "format": _call_format,
        "use_inference_chat_template": accepts_only(
            False, otherwise="a turn always continues from the sampled ids, as in verl 0.9.1, so remove the key"
        ),
        "*": accepts_only(otherwise="it is not among the multi-turn keys of verl 0.6 or 0.9"),
    }
    for leaves, rule in rules.items():
        yield f"{MULTI_TURN}: {leaves}", when(_has_episodes, rule, "the recipe uses no tools and no interaction")


def notes(given: GivenKeys) -> list[str]:
    """Return a sentence for each way in which episodes differ from verl's, where no given key accounts for it."""
    if not _has_episodes(given):
        return []
    sentences = [
        f"Unlike in verl, {_EVERY_ROW}.",
        "Unlike in verl, num_turns counts only the model's turns, and not the prompt or the replies.",
        "Unlike in verl, a call that cannot be parsed gets an error as its result, and the episode goes on.",
    ]
    if given.get(f"{MULTI_TURN}.max_parallel_calls") is None:
        sentences.append("Unlike in verl, which by default runs only a turn's first call, all run, one after another.")
    if "rollout.tool_timeout" not in given:
        sentences.append("Unlike in verl, a call has a time limit. Set rollout.tool_timeout=null for none.")
    reward_keys = (*(f"{section}.path" for section in FUNCTION_SECTIONS), "reward.function")
    if given.get("rollout.env") and not first_given(given, *reward_keys):
        sentences.append("Unlike in verl, data_source picks no reward beside rollout.env; reward.function adds one.")
    return sentences


def _is_switched_off(given: GivenKeys) -> bool:
    """Return whether the recipe turns multi-turn off. If the flag is left out, a row's `agent_name` may turn it on."""
    return read_flag(given, f"{MULTI_TURN}.enable") is False and given.get(_AGENT_LOOP) in (None, "single_turn_agent")


def _port(given: GivenKeys) -> str | None:
    """Return which of `EPISODE_SWITCHES` the user has set, if any."""
    return next((key for key in EPISODE_SWITCHES if given.get(key)), None)


def _has_episodes(given: GivenKeys) -> bool:
    """Return whether the recipe has tools or an environment, in our keys or in verl's."""
    return bool(_port(given)) or (not _is_switched_off(given) and any(given.get(key) for key in _VERL_PATHS))


def _unless_switched_off(rule: KeyRule) -> KeyRule:
    """Return a rule for the path of tools or an interaction, which is `rule` if the run is to use what it names."""

    def path_rule(path: Any, given: GivenKeys) -> KeyOutcome:
        if not path:
            return Unneeded("it names no file")
        if _is_switched_off(given) and not _port(given):
            return Differs(
                "multi_turn.enable is off, so the file is not read; verl's agent loop ignores that flag, and uses the "
                "file for rows whose agent_name is tool_agent"
            )
        return rule(path, given)

    return path_rule


def _turn_episodes_on(given: GivenKeys) -> KeyOutcome:
    """Return the outcome of a key that turns verl's tool loop on. Here the tools or the environment do that alone."""
    if not _has_episodes(given):
        return Refused("it needs multi_turn.function_tool_path, rollout.tools or rollout.env")
    return PartOf(_port(given) or "rollout.tools")


def _enable(is_on: Any, given: GivenKeys) -> KeyOutcome:
    """Translate `multi_turn.enable`."""
    if read_flag(given, f"{MULTI_TURN}.enable"):
        return _turn_episodes_on(given)
    if _has_episodes(given):
        return Unneeded("verl 0.9.1 does not read it, and other keys turn episodes on")
    return Unneeded("it is off")


def _agent_loop(name: Any, given: GivenKeys) -> KeyOutcome:
    """Translate `agent.default_agent_loop`, the loop of the rows that have no `agent_name`."""
    if name == "tool_agent":
        return _turn_episodes_on(given)
    if name == "single_turn_agent":
        return Differs(_EVERY_ROW) if _has_episodes(given) else Unneeded("that is how it works here")
    return _custom_agent_loop(name, given)


def _custom_agent_loop(loop: Any, given: GivenKeys) -> KeyOutcome:
    """Refuse the name or the file of a user's own agent loop, unless an environment replaces it."""
    if not loop:
        return IS_NULL
    if given.get("rollout.env"):
        return Differs("rollout.env takes the place of that agent loop")
    return Refused(f"an agent loop cannot run here; port it {_SEE_THE_MANUAL}, and add rollout.env=file.py:Class")


def _function_tools(path: Any, given: GivenKeys) -> KeyOutcome:
    """Translate the file of `@function_tool` functions, whose schemas come from their docstrings here too."""
    note = (
        "each public function is a tool under its own name, with or without @function_tool, and must return its "
        "result alone: no ToolResponse, reward or metrics; its schema also has the return type and a list's items"
    )
    return Translated("rollout.tools", path, note)


def _tool_classes(path: Any, given: GivenKeys) -> KeyOutcome:
    """Refuse the YAML file of `BaseTool` classes, unless the user names their port."""
    if port := _port(given):
        return Differs(f"{port} takes its place, and no tool's step reward or calc_reward reaches the reward function")
    return Refused(
        f"a BaseTool cannot run here; port it {_SEE_THE_MANUAL}, and add rollout.tools=file.py, or "
        "rollout.env=file.py:Class if it has state or rewards"
    )


def _interaction(path: Any, given: GivenKeys) -> KeyOutcome:
    """Refuse the YAML file of verl 0.6's interactions, unless an environment replaces them."""
    if given.get("rollout.env"):
        return Differs(
            "rollout.env takes its place, and its rewards count towards the score; verl only hands an interaction's to "
            "the reward function"
        )
    return Refused(f"an interaction cannot run here; port it {_SEE_THE_MANUAL}, and add rollout.env=file.py:Class")


def _schemas_for_prompt_length(rollout_key: str) -> KeyRule:
    """Return the rule for a copy of `rollout_key` in `data`, with which verl's filter measures a prompt."""

    def rule(path: Any, given: GivenKeys) -> KeyOutcome:
        if path == given.get(rollout_key):
            return IS_NULL if path is None else Unneeded(f"it repeats {rollout_key}")
        return Differs("a prompt's length counts the schemas of the tools that the run offers, and no others")

    return rule


def _turn_limit(limit: Any, given: GivenKeys) -> KeyOutcome:
    """Translate both of verl's limits on turns to the lower one. The model has one more turn than it gets replies."""
    if not limit:
        return Unneeded("it sets no limit")
    assistant_turns = given.get(f"{MULTI_TURN}.max_assistant_turns")
    user_turns = given.get(f"{MULTI_TURN}.max_user_turns")
    if not user_turns:
        return Translated("rollout.max_turns", assistant_turns)
    note = (
        "the model has at most max_user_turns + 1 turns, as in verl's agent loop; verl 0.6's SGLang rollout does not "
        "count tool results as user turns"
    )
    if assistant_turns:
        return Translated("rollout.max_turns", min(assistant_turns, user_turns + 1), note)
    return Translated("rollout.max_turns", user_turns + 1, note)


def _call_format(name: Any, given: GivenKeys) -> KeyOutcome:
    """Translate `multi_turn.format`, the name of verl's parser for tool calls."""
    if name is None:
        return IS_NULL
    if name not in _PARSER_BY_FORMAT:
        known = ", ".join(_PARSER_BY_FORMAT)
        reason = f"megarlhf parses {known}; for another format, add rollout.tool_parser=file.py:name"
        return Refused(reason, "rollout.tool_parser")
    return Translated("rollout.tool_parser", _PARSER_BY_FORMAT[name])
