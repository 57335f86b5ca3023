"""Which modules of a model get adapters: reading `target_modules` as PEFT does, and writing it for PEFT."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence

from megarlhf.errors import UserError
from megarlhf.weights.lora import projection_of

log = logging.getLogger(__name__)

ALL_LINEAR = "all-linear"

# A list of names, each of which is a module's whole name or its last parts; or one regex for the whole name.
Targets = str | Sequence[str]

_ROUTED_EXPERT = re.compile(r"(?P<experts>.*\.experts)\.\d+\.(?P<projection>\w+)")


def is_routed_expert(module: str) -> bool:
    """Return whether a module is a projection of one of an MoE layer's routed experts."""
    return bool(_ROUTED_EXPERT.fullmatch(module))


def select_modules(peft_names: Mapping[str, str], targets: Targets, excluded: Targets | None) -> frozenset[str]:
    """Return the modules that match `targets` and not `excluded`.

    `peft_names` has all that can be adapted, each with the name under which PEFT would see it.
    """
    if targets in (ALL_LINEAR, [ALL_LINEAR]):
        selected = set(peft_names)
    else:
        selected = set()
        for target in [targets] if isinstance(targets, str) else [[name] for name in targets]:
            matches = _matcher(target)
            if not (found := {module for module, name in peft_names.items() if matches(name)}):
                raise UserError(_describe_unmatched(target, peft_names))
            selected |= found
    if excluded:
        is_excluded = _matcher(excluded)
        kept = {module for module in selected if not is_excluded(peft_names[module])}
        if kept == selected:  # no refusal: verl's recipes exclude the vision tower, which is never adapted
            log.warning("exclude_modules=%s matches none of the modules that get adapters.", excluded)
        selected = kept
    if not selected:
        raise UserError("exclude_modules leaves none of them. Exclude fewer.")
    check_experts_alike(selected, peft_names)
    return frozenset(selected)


def check_experts_alike(selected: Collection[str], peft_names: Mapping[str, str]) -> None:
    """Refuse adapters on a layer's routed experts, unless they are on every projection, or on every `down_proj`.

    Experts are stacked in two parameters, here and in Transformers. PEFT misreads an adapter of the first alone.
    """
    experts_by_layer = defaultdict(list)
    for module in peft_names:
        if expert := _ROUTED_EXPERT.fullmatch(module):
            experts_by_layer[expert["experts"]].append(module)
    for modules in experts_by_layer.values():
        adapted = [module for module in modules if module in selected]
        down_projections = [module for module in modules if projection_of(module) == "down_proj"]
        if set(map(projection_of, adapted)) == {"down_proj"}:
            modules = down_projections
        if adapted and len(adapted) < len(modules):
            missing = next(module for module in modules if module not in selected)
            raise UserError(
                f"{peft_names[adapted[0]]} is adapted, and {peft_names[missing]} is not. Adapt all of a layer's routed "
                f"experts alike: in all three projections, in {projection_of(peft_names[down_projections[0]])} alone, "
                "or in none."
            )


def as_target_modules(selected: Collection[str], peft_names: Mapping[str, str], has_tower: bool) -> list[str]:
    """Return the `target_modules` with which PEFT adapts exactly the `selected` modules.

    These are short names, such as `q_proj`, unless those would match more, in some layer or in a vision tower.
    """
    projections = set(map(projection_of, selected))
    if not has_tower and len(selected) == sum(projection_of(module) in projections for module in peft_names):
        return sorted({projection_of(peft_names[module]) for module in selected})
    targets = set()
    for module in selected:
        if expert := _ROUTED_EXPERT.fullmatch(module):  # in memory, Transformers has a layer's experts in one module
            targets.add(f"{expert['experts']}.{projection_of(peft_names[module])}")
        else:
            targets.add(peft_names[module])
    return sorted(targets)


def _matcher(targets: Targets) -> Callable[[str], object]:
    """Return the test of whether a module's name is among `targets`."""
    if not isinstance(targets, str):
        endings = tuple(f".{name}" for name in targets)
        return lambda name: f".{name}".endswith(endings)
    try:
        return re.compile(targets).fullmatch
    except re.error as error:
        raise UserError(f"{targets!r} is no regular expression ({error}). Fix it, or give a list of names.") from None


def _describe_unmatched(target: Targets, peft_names: Mapping[str, str]) -> str:
    projections = ", ".join(dict.fromkeys(map(projection_of, peft_names.values())))
    if isinstance(target, str):
        return (
            f"{target!r} matches no module. Text is a regular expression for a whole name, such as "
            f"{next(iter(peft_names.values()))}. Or give {ALL_LINEAR}, or a list in brackets, from: {projections}."
        )
    return (
        f"{target[0]!r} is no module that can be adapted: embeddings, heads, routers and vision towers cannot, and nor "
        f"can experts that are published in stacks. Choose from: {projections}."
    )
