"""How a family's checkpoints differ from the weight map, whose names are Llama's, with tensors for each expert."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from megarlhf.weights.expert_stacks import Stacking

DECODER_PREFIX = "model."  # of the names of all tensors but the head's
CARRIED = "carried."  # followed by its key, it names a tensor that is only copied into exports


@dataclass(frozen=True, kw_only=True)
class CheckpointFormat:
    """The keys and forms in which a family's tensors are stored. The defaults are Llama's.

    The weight map's own names are read too, and so are experts both stacked and one by one. An export keeps the keys
    and forms that its source had. A model with random weights has no source, and takes the published ones.
    """

    # What a key may have in place of the `model.` of its name. The published one comes first.
    decoder_prefixes: tuple[str, ...] = (DECODER_PREFIX,)
    module_prefix: str = DECODER_PREFIX  # the same for the modules of Transformers' model, which PEFT goes by
    renames: Mapping[str, str] = field(default_factory=dict)  # from a part of a published key to that of its name
    stacked_experts: Stacking | None = None  # if they are published in stacks
    carried_prefixes: tuple[str, ...] = ()  # of the keys of tensors that nothing here runs, and that exports keep

    def name_of(self, key: str) -> str:
        """Map a checkpoint key to its internal name."""
        if key.startswith(self.carried_prefixes):
            return CARRIED + key
        for key_part, name_part in self.renames.items():
            key = key.replace(key_part, name_part)
        if prefixes := [prefix for prefix in self.decoder_prefixes if key.startswith(prefix)]:
            return DECODER_PREFIX + key.removeprefix(max(prefixes, key=len))
        return key

    def published_key(self, name: str) -> str:
        """Map an internal name to its published key, or to the key that it would have outside a stack."""
        if name.startswith(CARRIED):
            return name.removeprefix(CARRIED)
        return self._with_prefix(name, self.decoder_prefixes[0])

    def peft_name(self, name: str) -> str:
        """Map the internal name of a module or tensor to the one that it has in a PEFT adapter."""
        return self._with_prefix(f"{name}.", self.module_prefix).removesuffix(".")

    def _with_prefix(self, name: str, prefix: str) -> str:
        for key_part, name_part in self.renames.items():
            name = name.replace(name_part, key_part)
        return prefix + name.removeprefix(DECODER_PREFIX) if name.startswith(DECODER_PREFIX) else name
