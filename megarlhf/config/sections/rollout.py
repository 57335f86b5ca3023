"""`rollout.*`: how responses and episodes are sampled, in training and in validation."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from megarlhf.config.sections.base import NO_VALIDATION, NO_VALIDATION_SAMPLES, Section, Unused, section, setting
from megarlhf.config.tasks import Part
from megarlhf.errors import UserError

if TYPE_CHECKING:
    from megarlhf.config.schema import Config

# The built-in values of `rollout.tool_parser`.
TOOL_PARSERS = ("auto", "hermes", "qwen3_xml", "llama3_json", "glm45", "kimi_k2", "mistral", "olmo3", "harmony")

_SAMPLING_SETTINGS = ("tp", "ep", "top_k", "top_p", "stop", "gpu_memory_utilization", "max_num_seqs", "tools", "env")
_EPISODE_SETTINGS = ("max_turns", "tool_parser", "tool_timeout", "max_tool_response_length", "max_concurrent_calls")
_MAX_STOP_CHARACTERS = 1_000  # of a stop string; the cost of looking for one grows with its length
_STOP_EXAMPLE = """Write it as 'rollout.stop=["</answer>",2]', with each string in quotes."""


@dataclass
class ValidationConfig(Section):
    """The sampling parameters of validation."""

    temperature: float = setting(0.0, "Sampling temperature in validation; 0 is greedy.", least=0)
    n: int = setting(1, "Responses sampled per validation prompt.", least=1)
    top_k: int = setting("${rollout.top_k}", "Top-k sampling in validation; -1 or 0 turns it off.", least=-1)
    top_p: float = setting("${rollout.top_p}", "Top-p sampling in validation; 1 turns it off.", above=0, most=1)

    def unused(self, config: "Config", key: str) -> Iterator[Unused]:
        if not config.data.val_files:
            yield Unused(key, NO_VALIDATION)
            return
        if not self.temperature:
            for name in ("n", "top_k", "top_p"):
                yield Unused(f"{key}.{name}", f"{key}.temperature is 0, so all responses would be alike")
        if not config.generates:
            yield Unused(key, NO_VALIDATION_SAMPLES)


@dataclass
class RolloutConfig(Section):
    """The layout and memory of the rollout engine, its sampling parameters, and the tools and limits of episodes."""

    tp: int = setting("${actor.parallel.tp}", "Tensor-parallel size in the rollout.", least=1)
    ep: int = setting(
        "${actor.parallel.ep}",
        "Expert-parallel size in the rollout: dp ranks that share one set of MoE experts.",
        least=1,
    )
    n: int = setting(1, "Responses sampled per training prompt.", least=1, used_by=[Part.GENERATOR], training_only=True)
    # Not `training_only`: validation computes the log-probs of logged responses at this temperature.
    temperature: float = setting(
        1.0,
        "Sampling temperature. The actor's and the reference's log-probs use it too.",
        above=0,
        used_by=[Part.GENERATOR, Part.OFFLINE_PPO_LOSS],
    )
    top_k: int = setting(-1, "Sample from the k likeliest tokens; -1 or 0 turns it off.", least=-1)
    top_p: float = setting(
        1.0, "Sample from the likeliest tokens that hold this probability mass; 1 turns it off.", above=0, most=1
    )
    stop: Any = setting(None, "Strings or token ids that end a response besides EOS, such as `'[\"</answer>\"]'`.")
    tokens_per_step: int | None = setting(
        None,
        "Partial rollouts: the most tokens sampled for a response in one step. It then goes on in the next.",
        least=1,
        used_by=[Part.PPO_LOSS],
        training_only=True,
    )
    max_staleness: int | None = setting(
        None,
        "A group that was begun so many steps ago is sampled to its end, whatever `tokens_per_step` is.",
        least=0,
        used_by=[Part.PPO_LOSS],
        training_only=True,
    )
    gpu_memory_utilization: float = setting(0.6, "Share of free memory that the KV cache may take.", above=0, below=1)
    max_num_seqs: int = setting(1024, "Most sequences that one dp rank of the rollout decodes at once.", least=1)
    tools: str | None = setting(None, "`file.py`, whose typed and documented functions the model may call as tools.")
    env: str | None = setting(None, "`file.py:Class` of an environment, which replies and rewards turn by turn.")
    max_turns: int | None = setting(
        None, "Most turns of the model's in an episode. Null is as many as fit in `data.max_response_length`.", least=1
    )
    tool_parser: str = setting(
        "auto",
        "Format of tool calls: `hermes`, `qwen3_xml`, `llama3_json`, `glm45`, `kimi_k2`, `mistral`, `olmo3`, `harmony` "
        "or `file.py:name`. `auto` is the chat template's.",
    )
    tool_timeout: float | None = setting(
        60.0, "Seconds that one call of a tool or an environment may take; null is no limit.", above=0
    )
    max_tool_response_length: int = setting(
        2000, "Most characters of a tool's result that the model sees. A longer one loses its middle.", least=1
    )
    max_concurrent_calls: int = setting(
        128, "Most calls of tools and environments at work at once, on each dp rank of the rollout.", least=1
    )
    val_kwargs: ValidationConfig = section(ValidationConfig)

    @property
    def has_episodes(self) -> bool:
        """Whether a response is an episode: turns of the model's, between which tools or an environment reply."""
        return bool(self.tools or self.env)

    @property
    def stop_strings(self) -> tuple[str, ...]:
        r"""The strings in `stop`. Hydra has no escape for a line break, so `\n` is one, and `\\n` is a literal `\n`."""
        strings = (entry for entry in self._stop_entries if isinstance(entry, str))
        return tuple(re.sub(r"(\\?)\\n", lambda match: r"\n" if match[1] else "\n", string) for string in strings)

    @property
    def stop_token_ids(self) -> tuple[int, ...]:
        """The token ids in `stop`."""
        return tuple(entry for entry in self._stop_entries if isinstance(entry, int))

    @property
    def _stop_entries(self) -> list[Any]:
        if self.stop is None:
            return []
        return self.stop if isinstance(self.stop, list) else [self.stop]

    def check(self, config: "Config", key: str) -> None:
        for entry in self._stop_entries:
            if isinstance(entry, str):
                _check_stop_string(entry)
            elif type(entry) is not int or entry < 0:
                raise UserError(f"rollout.stop takes strings and token ids, and not {entry!r:.80}. {_STOP_EXAMPLE}")
        if self.tools and not self.tools.endswith(".py"):
            raise UserError(
                f"rollout.tools={self.tools} is not valid. Name a Python file, as file.py: all of its public functions "
                "are tools."
            )
        if self.tool_parser not in TOOL_PARSERS and ".py:" not in self.tool_parser:
            raise UserError(
                f"rollout.tool_parser={self.tool_parser} is not valid. Choose from: {', '.join(TOOL_PARSERS)}, or "
                "file.py:name."
            )
        if self.env and config.has(Part.LOGGED_REWARDS) and config.algorithm.offline.reward == "manager":
            raise UserError(
                "rollout.env cannot reward logged responses, which algorithm.offline.reward=manager scores. Train with "
                "task=ppo, or leave rollout.env out."
            )
        if self.tokens_per_step and config.actor.moe.replay_routing:
            raise UserError(
                "actor.moe.replay_routing needs each response from one set of weights, and rollout.tokens_per_step "
                "spreads it over several. Leave one out."
            )
        if self.has_episodes and not config.data.apply_chat_template:
            raise UserError(
                "rollout.tools and rollout.env need the chat template, which writes what lies between an episode's "
                "turns. Set data.apply_chat_template=true."
            )

    def unused(self, config: "Config", key: str) -> Iterator[Unused]:
        samples_in_training = config.is_online and not config.trainer.val_only
        if not config.generates:
            for name in _SAMPLING_SETTINGS:
                yield Unused(f"rollout.{name}", NO_VALIDATION_SAMPLES)
        elif not samples_in_training and not self.val_kwargs.temperature:
            for name in ("top_k", "top_p"):
                yield Unused(f"rollout.{name}", "only validation samples, and it is greedy", warn_only=True)
        if not self.tokens_per_step:
            yield Unused("rollout.max_staleness", "rollout.tokens_per_step is null, so every step finishes its groups")
        if not config.runs_episodes:
            for name in _EPISODE_SETTINGS:
                yield Unused(f"rollout.{name}", "no episodes run, which takes rollout.tools or rollout.env")


def _check_stop_string(string: str) -> None:
    """Refuse a stop string that every response holds, or that none can."""
    if not string:
        raise UserError(f"rollout.stop has an empty string, which would end every response at once. {_STOP_EXAMPLE}")
    if len(string) > _MAX_STOP_CHARACTERS:
        raise UserError(f"rollout.stop has a string of over {_MAX_STOP_CHARACTERS:,} characters. Give only its end.")
    try:
        string.encode()
    except UnicodeEncodeError:
        raise UserError(f"rollout.stop has {string!a:.80}, which is not valid Unicode. Give it as UTF-8.") from None
