"""Placement: from the settings to each role's ranks and layout, refusing what cannot work."""

import math
import re
from dataclasses import asdict, replace
from typing import NamedTuple

from megarlhf.config.roles import REWARD_ROLE, roles_of
from megarlhf.config.schema import Config, within
from megarlhf.config.sections.roles import RoleConfig, TrainedConfig
from megarlhf.errors import UserError
from megarlhf.models.architecture import Architecture
from megarlhf.parallel.layout import Layout, divisors

_RANK_OR_RANGE = re.compile(r"\s*(?P<first>\d{1,9})(?:\s*-\s*(?P<last>\d{1,9}))?\s*")


class Placement(NamedTuple):
    """A role's layout, and the job's ranks that hold it."""

    layout: Layout
    ranks: tuple[int, ...]


def ranks_of(config: Config, name: str, world_size: int) -> tuple[int, ...]:
    """Return the ranks that the setting `<name>.ranks` lists, in order. By default a role is on all of the job's."""
    given = config.get(f"{name}.ranks")
    if given is None:
        return tuple(range(world_size))
    invalid = f"{name}.ranks={given} is not valid. Write a range such as 0-7, or a list such as [0-3,8]."
    items = given if isinstance(given, list) else str(given).split(",")
    if not items:
        raise UserError(invalid)

    ranks: set[int] = set()
    for item in items:
        match = _RANK_OR_RANGE.fullmatch(str(item))
        if not match:
            raise UserError(invalid)
        first = int(match["first"])
        last = int(match["last"] or first)
        if first > last:
            raise UserError(invalid)
        if last >= world_size:
            raise UserError(
                f"{name}.ranks={given} names rank {last}, and this job has 0 to {world_size - 1}. Change either."
            )
        ranks.update(range(first, last + 1))
    return tuple(sorted(ranks))


def check_none_idle(config: Config, world_size: int) -> None:
    """Refuse a job in which some rank holds no role."""
    idle = set(range(world_size))
    for name in roles_of(config):
        idle.difference_update(ranks_of(config, name, world_size))
    if idle:
        others = f", nor on {len(idle) - 1} more" if len(idle) > 1 else ""
        raise UserError(
            f"No role is on rank {min(idle)}{others}. Add to a role's ranks, as in actor.ranks=0-7, or start fewer."
        )


def place(config: Config, name: str, model: Architecture, world_size: int) -> Placement:
    """Return the layout and ranks of the role `name`, or refuse them.

    A size that the role only takes over from the actor is lowered where its own model or ranks cannot have it. A role
    that can share the frozen weights of an actor with LoRA takes over its strategy too.
    """
    role: RoleConfig = config.get(name)
    ranks = ranks_of(config, name, world_size)
    layout = Layout(**asdict(role.parallel), strategy=role.strategy)
    if _shares_actors_base(config, name) and ranks == ranks_of(config, "actor", world_size):
        layout = replace(layout, strategy=config.actor.strategy)

    def follows_actor(size: str) -> bool:
        return name != "actor" and _follows_actor(config, f"{name}.parallel.{size}")

    if name in (REWARD_ROLE, "teacher") and follows_actor("pp") and layout.pp > model.num_layers:
        layout = replace(layout, pp=1)
    if follows_actor("vpp") and (layout.pp == 1 or layout.pp * layout.vpp > model.num_layers):
        layout = replace(layout, vpp=1)
    if follows_actor("ep"):
        dp_cp_size = len(ranks) // (layout.tp * layout.pp)
        layout = replace(layout, ep=math.gcd(layout.ep, dp_cp_size) if model.moe else 1)
    model.check(layout, len(ranks), f"{name}.parallel")
    if isinstance(role, TrainedConfig):
        _check_moe_settings(name, role, model)
    return Placement(layout, ranks)


def generation_layout(config: Config, model: Architecture, num_ranks: int) -> Layout:
    """Return the layout at which the actor's `num_ranks` ranks generate, or refuse it."""
    tp = config.rollout.tp
    if num_ranks % tp:
        valid = ", ".join(map(str, divisors(num_ranks)))
        raise UserError(f"rollout.tp={tp} does not divide the {num_ranks} ranks. Choose from: {valid}.")
    ep = config.rollout.ep
    if _follows_actor(config, "rollout.ep"):
        ep = math.gcd(ep, num_ranks // tp)
    layout = Layout(tp, ep=ep)
    model.check(layout, num_ranks, "rollout")
    return replace(layout, sequence_parallel=False)


def _check_moe_settings(name: str, role: TrainedConfig, model: Architecture) -> None:
    """Refuse any of `<name>.moe.*` that the model has no use for."""
    for key, value in asdict(role.moe).items():
        if not value:
            continue
        if not model.moe:
            raise UserError(f"{name}.moe.{key} would have no effect: the model has no experts. Leave it out.")
        if key == "bias_update_rate" and not model.moe.has_balancing_bias:
            raise UserError(f"{name}.moe.{key} would have no effect: the model has no routing bias. Leave it out.")


def _shares_actors_base(config: Config, name: str) -> bool:
    """Return whether a role has the frozen weights of an actor with LoRA, split alike, and no strategy of its own."""
    role = config.get(name)
    if name not in ("ref", "critic") or not config.actor.lora.enabled or (name == "critic" and not role.lora.enabled):
        return False
    has_own_strategy = role.strategy != RoleConfig.strategy or f"{name}.strategy" in config.command_line_keys
    has_same_model = config.model.is_named_by(role.model.path)
    return has_same_model and role.parallel == config.actor.parallel and not has_own_strategy


def _follows_actor(config: Config, key: str) -> bool:
    """Return whether a parallel size is only the actor's, taken over by default, and not one that the user typed."""
    same_as_actor = config.get(key) == getattr(config.actor.parallel, key.rpartition(".")[2])
    return same_as_actor and not any(within(key, typed) for typed in config.command_line_keys)
