"""From a verl recipe to our overrides, with an account of every key."""

import logging
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from megarlhf.config import schema
from megarlhf.config.effects import without_effect
from megarlhf.config.load import closest_key, compose_config, quoted
from megarlhf.config.schema import Config, within
from megarlhf.config.verl import table
from megarlhf.config.verl.recipe import Unresolved, read_recipe
from megarlhf.config.verl.rules import Fate, Given, Refused, Translated, Unneeded
from megarlhf.errors import UserError

log = logging.getLogger(__name__)

_BARE = re.compile(r"(?!(true|false|null|inf|nan)$)([a-z_/]|\.\.?/)[\w/.:-]*", re.IGNORECASE | re.ASCII)


@dataclass
class Translation:
    given: Given
    fates: dict[str, Fate]  # of verl's keys, and of the defaults that were taken
    own: dict[str, Any]  # our keys among the given ones
    recipe: list[str]  # the override that picks one of our experiments
    notes: list[str] = field(default_factory=list)

    @property
    def settings(self) -> dict[str, Any]:
        return {fate.key: fate.value for fate in self.fates.values() if isinstance(fate, Translated)} | self.own

    @property
    def overrides(self) -> list[str]:
        return self.recipe + [f"{key}={_written(value)}" for key, value in self.settings.items()]

    def account(self) -> Iterator[str]:
        for key, fate in self.fates.items():
            said = f"{key}={_written(self.given[key])}" if key in self.given else key
            if isinstance(fate, Translated):
                how = "translated" if key in self.given else "verl's default"
                yield f"{how}: {said} -> {fate.key}={_written(fate.value)}" + f" ({fate.note})" * bool(fate.note)
            elif key in self.given:
                yield f"{'refused' if isinstance(fate, Refused) else 'not needed'}: {said} ({fate.reason})"
        yield from (f"our own: {key}={_written(value)}" for key, value in self.own.items())
        yield from self.notes

    @property
    def machines(self) -> tuple[int, int] | None:
        return table.machines(self.given)

    def command(self, words: Sequence[str], ranks: int) -> str:
        """`words` come before the overrides. `ranks` are those that torchrun started, if it did."""
        nodes, gpus = self.machines or (1, 1)
        if ranks and ranks != nodes * gpus:
            local = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
            nodes, gpus = ranks // local, local
        start = "megarlhf"
        if words[0] == "train" and nodes * gpus > 1:
            start = f"torchrun {f'--nnodes={nodes} ' * (nodes > 1)}--nproc_per_node={gpus} -m megarlhf"
        return f"{start} {shlex.join([*words, *self.overrides])}"


def translate(file: str | None, overrides: Sequence[str], config_dir: str | None = None) -> Translation:
    """Logs what became of each key, also if some are refused."""
    recipe = [override for override in overrides if re.match(r"\+*experiment=", override)]
    given = read_recipe(file, [override for override in overrides if override not in recipe])
    own = {key: value for key, value in given.items() if key in schema.DEFAULTS and not table.rule_for(key)}
    fates = {key: _fate(key, value, given) for key, value in given.items() if key not in own}
    translation = Translation(given, fates, own, recipe)
    try:
        base = compose_config(recipe, config_dir)
        _settle_rivals(translation, base)
        if refused := [f"{key}: {fate.reason}." for key, fate in fates.items() if isinstance(fate, Refused)]:
            raise UserError(f"Change or remove {'these keys' if refused[1:] else 'this key'}. {' '.join(refused)}")
        _add_defaults(translation, base)
        _drop_idle(translation, config_dir)
    finally:
        log.info("verl's keys:\n  %s", "\n  ".join(translation.account()))
    return translation


def _fate(key: str, value: Any, given: Given) -> Fate:
    if not (rule := table.rule_for(key)):
        patterns = [pattern for pattern, _ in table.table()]
        if value is None and any(known.startswith(f"{key}.") for known in (*patterns, *schema.DEFAULTS)):
            return Unneeded("the section is empty")
        close = closest_key(key, [*(pattern for pattern in patterns if "*" not in pattern), *schema.DEFAULTS])
        return Refused("neither verl 0.9.1 nor megarlhf has it" + f"; the closest is {close}" * bool(close))
    usable = {name: other for name, other in given.items() if not isinstance(other, Unresolved)}
    try:
        fate = rule(value, usable)
    except UserError:
        raise
    except (TypeError, ValueError, ArithmeticError):
        fate = Refused("its value, or that of a key that goes with it, is not of the right type")
    if isinstance(value, Unresolved) and not isinstance(fate, Unneeded):
        return Refused("its value is missing, or refers to a key that is not given")
    return fate


def _settle_rivals(translation: Translation, base: Config) -> None:
    """Several of verl's keys can mean one of ours. Ours wins; then one that is not at its default."""
    fates, winners = translation.fates, dict[str, tuple[str, Any]]()
    settings = [(key, fate) for key, fate in fates.items() if isinstance(fate, Translated)]
    resting = {key: fate.value == _usual(fate.key, base) for key, fate in settings}
    for key, fate in sorted(settings, key=lambda pair: resting[pair[0]]):
        if fate.key in translation.own:
            fates[key] = Unneeded(f"{fate.key} is given too")
        elif (winner := winners.setdefault(fate.key, (key, fate.value)))[1] != fate.value:
            reason = f"{winner[0]} sets {fate.key} to {_written(winner[1])}"
            fates[key] = Unneeded(reason) if resting[key] else Refused(reason)


def _usual(key: str, base: Config) -> Any:
    return base.get(key) if key in schema.DEFAULTS else None


def _add_defaults(translation: Translation, base: Config) -> None:
    """What one of our experiments sets is not left out."""
    given, plain, taken = translation.given, compose_config([]), set(translation.settings)
    on = {table.KL_IN_REWARD: table.kl_in_reward(given), table.KL_IN_LOSS: table.kl_in_loss(given)}
    defaults: dict[str, Any] = table.DEFAULTS | on
    if "actor.clip_ratio" in taken and f"{table.ACTOR}.clip_ratio_low" in given:  # which does not move the upper bound
        defaults[f"{table.ACTOR}.clip_ratio_high"] = given.get(f"{table.ACTOR}.clip_ratio", 0.2)
    if f"{table.ACTOR}.strategy" in given:
        defaults[f"{table.REF}.strategy"] = given[f"{table.ACTOR}.strategy"]
    for key, value in defaults.items():
        fate = _fate(key, value, given)
        if key in given or not isinstance(fate, Translated) or fate.key in taken:
            continue
        if base.get(fate.key) == plain.get(fate.key):
            translation.fates[key] = fate
    for key, term in ((table.KL_IN_REWARD, "reward"), (table.KL_IN_LOSS, "loss")):
        if on[key] and given.get(key) is None:
            translation.notes.append(
                f"Unlike in verl, KL in the {term} is on: it is configured, and {key} is not false. "
                "Set that to false for verl's behaviour."
            )


def _drop_idle(translation: Translation, config_dir: str | None) -> None:
    """verl passes over a setting that has no effect. Ours would refuse it."""
    config, fates = compose_config(translation.overrides, config_dir), translation.fates
    idle = list(without_effect(config))
    for key, fate in fates.items():
        if not isinstance(fate, Translated):
            continue
        if reason := next((reason for section, reason in idle if within(fate.key, section)), None):
            fates[key] = Unneeded(f"it has no effect, because {reason}")


def _written(value: Any, nested: bool = False) -> str:
    """In the grammar of Hydra's overrides, to which we add a path that starts with `~`."""
    if isinstance(value, list):
        return f"[{','.join(_written(item, True) for item in value)}]"
    if isinstance(value, dict):
        return f"{{{','.join(f'{name}:{_written(item, True)}' for name, item in value.items())}}}"
    if isinstance(value, bool | None):
        return {True: "true", False: "false", None: "null"}[value]
    if not isinstance(value, str):
        return str(value)
    return value if _BARE.fullmatch(value if nested else value.replace("~/", "/", 1)) else quoted(value)
