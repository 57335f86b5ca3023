"""A pretrained model with LoRA adapters, as the source of a role: new ones, or those of a PEFT adapter."""

import hashlib
import logging
from functools import cached_property
from typing import Any

from torch import Tensor

from megarlhf.config.roles import Purpose
from megarlhf.config.schema import Config
from megarlhf.config.sections.lora import LoRAConfig
from megarlhf.config.sections.model import resolve_model
from megarlhf.config.sections.roles import TrainedConfig
from megarlhf.errors import UserError, about
from megarlhf.models.pretrained import Pretrained
from megarlhf.parallel.world import world
from megarlhf.weights.fingerprint import digest_file
from megarlhf.weights.hub import find_adapter_folder
from megarlhf.weights.initial_weights import initial_adapter_values
from megarlhf.weights.lora import A_SUFFIX, B_SUFFIX, LoRASpec
from megarlhf.weights.lora_targets import as_target_modules, check_experts_alike, is_routed_expert, select_modules
from megarlhf.weights.peft_files import KEY_PREFIX, MERGE_WITH_PEFT, read_adapter_config, read_adapter_headers
from megarlhf.weights.shard_slice import Box, Shape
from megarlhf.weights.stored_weights import StoredWeights
from megarlhf.weights.weight_map import WeightMap

log = logging.getLogger(__name__)


class Adapted(Pretrained):
    """A `base` model with the adapters that `settings` describe. It has the base's config, tokenizer and files.

    `key` is that of the settings, for messages. `seed` decides the starting values of new adapters.
    """

    lora: LoRASpec

    def __init__(self, base: Pretrained, settings: LoRAConfig, key: str, seed: int) -> None:
        self._base = base
        self._adapter_seed = f"{seed} {key}"
        self._adapted_maps: dict[WeightMap, WeightMap] = {}
        self._peft_names = {module: self.peft_name(module) for module in self._adaptable_modules()}

        if settings.adapter_path:
            self._adapter_label = f"{key}.adapter_path={settings.adapter_path}"
            with about(self._adapter_label):
                self.lora, self._stored_adapter = self._open_adapter(settings.adapter_path)
        else:
            self._adapter_label = f"{key}.target_modules"
            if self.family.checkpoint.stacked_experts:
                log.info("%s: the routed experts get no adapters, since PEFT could not load them for this family.", key)
            with about(self._adapter_label):
                modules = select_modules(self._peft_names, settings.target_modules, settings.exclude_modules)
            self.lora = LoRASpec(settings.rank, settings.alpha, modules)
            self._stored_adapter = StoredWeights([], self._name_in_adapter, self._adapter_label)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)

    @property
    def base(self) -> Pretrained:
        """The model without its adapters."""
        return self._base

    @cached_property
    def stored(self) -> StoredWeights:
        """The tensors in the base model's weight files."""
        return self._base.stored

    @cached_property
    def adapter_digest(self) -> str | None:
        """The SHA-256 of the stored adapter's weights, if there is one. All ranks ask for it together."""
        files = self._stored_adapter.files
        return world().on_rank_zero(lambda: digest_file(files[0]).hex()) if files else None

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the starting model. New adapters change nothing, so with those it is the base's."""
        if not self.adapter_digest:
            return self._base.fingerprint
        return hashlib.sha256(f"{self._base.fingerprint} {self.adapter_digest} {self.lora.scale}".encode()).hexdigest()

    def weight_map(self, purpose: Purpose, trained: bool = False) -> WeightMap:
        """Return the base's weight map with the adapters, once a stored adapter is known to fit it."""
        base_map = self._base.weight_map(purpose, trained)
        if base_map not in self._adapted_maps:
            weight_map = WeightMap(self.architecture, base_map.scalar_head, self.lora)
            self.check_stored_adapter(weight_map)
            self._adapted_maps[base_map] = weight_map
        return self._adapted_maps[base_map]

    def check_stored_adapter(self, weight_map: WeightMap) -> None:
        """Refuse a stored adapter unless it has the map's adapters, in their shapes, and at most a scalar head more."""
        if self._stored_adapter.headers:
            with about(self._adapter_label):
                self._compare_headers(weight_map)

    def read(self, name: str, shape: Shape, box: Box) -> Tensor:
        """Return a box of a tensor: from the stored adapter, a new adapter's initial values, or from the base."""
        if name in self._stored_adapter.headers:
            return self._stored_adapter.read(name, box)
        if name.endswith((A_SUFFIX, B_SUFFIX)):
            return initial_adapter_values(name, shape, box, self._adapter_seed)
        return self._base.read(name, shape, box)

    def peft_name(self, name: str) -> str:
        """Map an internal name of a module or tensor to its name in a PEFT adapter."""
        return self.family.checkpoint.peft_name(name)

    def peft_config(self, weight_map: WeightMap) -> dict[str, Any]:
        """Return the `adapter_config.json` of a role that was built from this model."""
        head = weight_map.scalar_head
        return {
            "peft_type": "LORA",
            "task_type": "SEQ_CLS" if head else "CAUSAL_LM",
            "base_model_name_or_path": self.location,
            "r": self.lora.rank,
            "lora_alpha": int(self.lora.alpha) if self.lora.alpha % 1 == 0 else self.lora.alpha,
            "use_rslora": self.lora.rank_stabilized,
            "target_modules": as_target_modules(self.lora.modules, self._peft_names, has_tower=self.has_tower),
            "modules_to_save": [head.name] if head else None,
            "lora_dropout": 0.0,
            "bias": "none",
            "inference_mode": True,
        }

    def _adaptable_modules(self) -> list[str]:
        """Return the modules that can have adapters. PEFT reads an expert's only if experts are published unstacked."""
        modules = WeightMap(self.architecture).linear_modules
        if self.family.checkpoint.stacked_experts:
            return [module for module in modules if not is_routed_expert(module)]
        return modules

    def _open_adapter(self, path: str) -> tuple[LoRASpec, StoredWeights]:
        """Read a PEFT adapter's config and headers. Its tensors, and not its `target_modules`, say what it adapts."""
        folder = find_adapter_folder(path)
        config = read_adapter_config(folder)
        stored = StoredWeights(read_adapter_headers(folder), self._name_in_adapter, self._adapter_label)
        modules = frozenset(module for module in self._peft_names if module + A_SUFFIX in stored.headers)
        if not modules:
            raise UserError(f"it adapts no module of {self.name}. Check that it was trained on that model.")
        check_experts_alike(modules, self._peft_names)
        trained_on = config.get("base_model_name_or_path")
        if isinstance(trained_on, str) and trained_on and resolve_model(trained_on) != resolve_model(self.name):
            log.warning(
                "%s was trained on %r. Make sure that %s is that model, with no adapter merged in.",
                self._adapter_label,
                trained_on[:200],
                self.name,
            )
        if config.get("lora_dropout"):
            log.info("%s: its lora_dropout is not applied.", self._adapter_label)
        lora = LoRASpec(config["r"], config["lora_alpha"], modules, bool(config.get("use_rslora")))
        return lora, stored

    def _name_in_adapter(self, key: str) -> str:
        """Map the key of a tensor in a PEFT adapter to its internal name."""
        return self._name_of(key.removeprefix(KEY_PREFIX))

    def _compare_headers(self, weight_map: WeightMap) -> None:
        headers = self._stored_adapter.headers
        for name, header in headers.items():
            if name not in weight_map.adapter_file_tensors:
                raise UserError(
                    f"{header.key} is no adapter of a linear layer in this model's decoder, and no head that it has. "
                    f"Check that it was trained on {self.name}. If it was: {MERGE_WITH_PEFT}"
                )
            if header.shape != weight_map.tensors[name]:
                raise UserError(
                    f"{header.key} has shape {header.shape}, and {weight_map.tensors[name]} is needed. Check that it "
                    f"was trained on {self.name}."
                )
        for module in sorted(self.lora.modules):
            if module + B_SUFFIX not in headers:
                raise UserError(f"it has a lora_A for {module}, and no lora_B. Download or save it again.")


def with_adapters(config: Config, role: str, base: Pretrained) -> Pretrained:
    """Return the model that a role starts from: `base`, with any adapters that the settings give the role.

    The reference is the actor's starting model, so it has the adapter that the actor starts from, frozen.
    """
    owner = "actor" if role == "ref" and not config.ref.model.path else role
    settings = config.get(owner)
    if not isinstance(settings, TrainedConfig):
        return base
    trains_new_adapters = settings.lora.rank and owner == role and config.trains
    if not (settings.lora.adapter_path or trains_new_adapters):
        return base
    return Adapted(base, settings.lora, f"{owner}.lora", config.trainer.seed)
