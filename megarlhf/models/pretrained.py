"""A Hugging Face model as the source of a role: one object for its config, tokenizer, weights and vision tower.

Opening one reads only the small files. The weights are downloaded and checked when a weight map is first asked for, and
each rank then reads only its own shard slices. The work itself is in `model_config`, `vision/processor`, and the
`weights` package's `tokenizer`, `stored_weights`, `initial_weights` and `fingerprint`.
"""

from collections.abc import Iterable
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModel
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

from megarlhf.config.roles import Purpose
from megarlhf.config.schema import DEFAULTS, Config
from megarlhf.config.sections.rollout import RolloutConfig
from megarlhf.config.tasks import Part
from megarlhf.data.chat import Codec
from megarlhf.data.chat_template import ChatTemplate
from megarlhf.errors import UserError, about
from megarlhf.models.families import use_family_file
from megarlhf.models.model_config import load_model_config
from megarlhf.models.score_padding import SKIPS_PAD, ScorePadding, choose_padding
from megarlhf.models.template_check import check_chat_template
from megarlhf.models.vision.processor import VisionProcessor
from megarlhf.models.vision.tower import VisionTower
from megarlhf.parallel.activity import activity
from megarlhf.weights.checkpoint_format import CARRIED
from megarlhf.weights.config_files import read_json
from megarlhf.weights.expert_stacks import StackedTensor, StackSlot, slot_of
from megarlhf.weights.fingerprint import model_fingerprint
from megarlhf.weights.headers import read_headers
from megarlhf.weights.hub import find_folder
from megarlhf.weights.initial_weights import NEW_HEAD, initial_values
from megarlhf.weights.lora import LoRASpec
from megarlhf.weights.model_files import OPTIONAL_FILES, SINGLE_FILE
from megarlhf.weights.shard_slice import Box, Shape, whole_box
from megarlhf.weights.stored_weights import StoredWeights
from megarlhf.weights.template_files import TemplateSource, read_chat_template
from megarlhf.weights.tokenizer import load_tokenizer, read_eos_ids, special_tokens_of
from megarlhf.weights.weight_map import ScalarHead, WeightMap

_TOWER = "tower."  # starts the names of a vision tower's tensors
_VISION_SETTINGS = ("model.processor_kwargs", "data.image_key", "data.max_image_pixels")


class Pretrained:
    """The model in a folder, or under a hub name.

    `label` is the setting that names it, for messages. With a `seed` its weights are random, and the folder needs none.
    With `config_only` it has no tokenizer or image processor. `processor_kwargs` change that processor's settings.
    """

    lora: LoRASpec | None = None  # only an `Adapted` model has adapters

    def __init__(
        self,
        path: str | Path,
        label: str = "",
        seed: int | None = None,
        config_only: bool = False,
        processor_kwargs: dict[str, Any] | None = None,
    ) -> None:
        self.name = str(path)
        self.seed = seed
        self._label = f"{label}={path}" if label else str(path)
        self._weight_maps: dict[tuple[bool, bool], WeightMap] = {}
        self._towers: dict[torch.dtype, VisionTower] = {}

        with about(self._label):
            self.folder = find_folder(self.name, () if config_only else OPTIONAL_FILES)
            self._model_config = load_model_config(self.folder)
            self.family = self._model_config.family
            self.raw_config = self._model_config.raw
            self.whole_config = self._model_config.whole
            self.config = self._model_config.text
            self.architecture = self._model_config.architecture
            self.tokenizer: Any = None if config_only else load_tokenizer(self.folder)
            self.own_eos_ids = read_eos_ids(self.folder, self.raw_config, self.tokenizer)
            self.vision = None if config_only else self._open_vision(processor_kwargs or {})

        # What a run may change, and an export then carries.
        self.eos_ids = self.own_eos_ids  # those that the model's files name, and any from `add_eos_ids`
        self.special_stop_ids: frozenset[int] = (
            frozenset()
        )  # special tokens at which `rollout.stop` ends training samples
        self.new_chat_template: TemplateSource | None = None  # from `replace_chat_template`

        # Embeddings often have spare rows. No token stands for them, so no distribution includes them.
        self.vocab_size = self.architecture.embedding_rows
        if self.tokenizer is not None:
            self.vocab_size = min(self.vocab_size, max(self.tokenizer.get_vocab().values()) + 1)
        self.pad_id: int | None = self.config.pad_token_id  # a text's score is read at the last token that is not this
        self.keeps_score_position = False  # set for a run that resumes a head which was trained with that pad

    @property
    def base(self) -> "Pretrained":
        """The model without LoRA adapters, which this one is."""
        return self

    @property
    def has_tower(self) -> bool:
        """Whether Transformers' model has a vision tower beside the language model, even one that is not run here."""
        return self.whole_config is not self.config

    @property
    def classifier_class(self) -> str | None:
        """The name of Transformers' class for this model with a scalar head, if it has one."""
        return MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES.get(self.whole_config.model_type)

    @property
    def location(self) -> str:
        """The hub name, or the folder's absolute path, by which another process finds this model."""
        path = Path(self.name).expanduser()
        return str(path.absolute()) if path.is_dir() else self.name

    @property
    def codec(self) -> Codec:
        """What turns this model's prompts into token ids, and its responses into text."""
        images = self.vision.codec if self.vision else None
        return Codec(self.tokenizer, self.vocab_size, self.eos_ids, self.pad_id, images)

    def replace_chat_template(self, template: TemplateSource) -> None:
        """Render conversations with this template, and export it, in place of the model's own if that is another."""
        if template != self.tokenizer.chat_template:
            self.tokenizer.chat_template = template
            self.new_chat_template = template

    def add_eos_ids(self, ids: Iterable[int]) -> None:
        """Treat these tokens as EOS too: in sampling, in any `codec` that is asked for later, and in exports."""
        self.eos_ids = frozenset([*self.eos_ids, *ids])

    # Weights

    @cached_property
    def stored(self) -> StoredWeights:
        """The tensors in the weight files, or none if the weights are random. The first use may download the files."""
        headers = []
        if self.seed is None:
            headers = list(read_headers(find_folder(self.name, weights=[SINGLE_FILE])))
        stacking = self.family.checkpoint.stacked_experts
        interleaved = bool(stacking and stacking.interleaved)
        mtp_layers = self._model_config.mtp_layers
        return StoredWeights(headers, self._name_of, self._label, mtp_layers, self.raw_config, interleaved)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the weights' bytes and the config. All ranks ask for it together."""
        return model_fingerprint(self.stored.files, self.raw_config, self.vocab_size, self.seed)

    def weight_map(self, purpose: Purpose, trained: bool = False) -> WeightMap:
        """Return a role's weight map, once the files are known to hold all that it needs and nothing unexplained.

        A critic's head may be missing, and then starts at zero. So may that of a reward model that is to be `trained`.
        """
        has_scalar_head = purpose != "policy"
        may_lack_head = purpose == "value" or (has_scalar_head and trained)
        variant = (has_scalar_head, may_lack_head)
        if variant not in self._weight_maps:
            with about(self._label):
                scalar_head = (self.stored.scalar_head or ScalarHead()) if has_scalar_head else None
                weight_map = WeightMap(self.architecture, scalar_head)
                if self.seed is None:
                    may_lack = {NEW_HEAD} if may_lack_head else set()
                    self.stored.check_matches(weight_map, self.frozen_tensors, may_lack, self.key_of)
            self._weight_maps[variant] = weight_map
        return self._weight_maps[variant]

    def read(self, name: str, shape: Shape, box: Box) -> Tensor:
        """Return a box of a tensor of this `shape`: from the files, or its initial values if they do not hold it."""
        activity.heartbeat()
        if name in self.stored.headers:
            return self.stored.read(name, box)
        return initial_values(name, shape, box, self.seed, self.config.initializer_range, self._constants.get(name))

    @cached_property
    def _constants(self) -> dict[str, float | None]:
        """For each tensor of the decoder, any value that its kind of layer wants it to start from."""
        return {name: spec.initial_value for spec in self.architecture.decoder_specs() for name in spec.tensors}

    def key_of(self, name: str) -> str:
        """Map an internal tensor name to its checkpoint key, or to the key that it would have outside its stack."""
        if name in self.stored.headers:
            return self.stored.headers[name].key
        if self.family.vision and name.startswith(_TOWER):
            return self.family.vision.published_key(name.removeprefix(_TOWER))
        return self.family.checkpoint.published_key(name)

    def slot_of(self, name: str) -> StackSlot | None:
        """Return where a tensor lies in a stack of experts, if the checkpoint, or else the published one, has it so."""
        if name in self.stored.headers:
            tensor = self.stored.headers[name]
            return tensor.slot if isinstance(tensor, StackedTensor) else None
        stacking = self.family.checkpoint.stacked_experts
        moe = self.architecture.moe
        return slot_of(self.key_of(name), stacking, moe.num_experts) if stacking and moe else None

    def _name_of(self, key: str) -> str:
        """Map a checkpoint key to its internal name, in which a vision model's language model is a plain text model."""
        if self.family.vision and (name_in_tower := self.family.vision.tower_name(key)):
            return _TOWER + name_in_tower
        return self.family.checkpoint.name_of(key)

    @cached_property
    def frozen_tensors(self) -> dict[str, Shape]:
        """The shapes of the tensors outside the weight map, which exports keep: the tower's, and the carried ones."""
        if self.seed is not None and self.has_tower and not self.family.vision:
            return self._random_carried_tensors()
        return self.tower_tensors | self.stored.carried_tensors

    def _random_carried_tensors(self) -> dict[str, Shape]:
        """Return the shapes of a tower that is never run, and that the export of a random model needs even so."""
        with torch.device("meta"):
            tensors = AutoModel.from_config(deepcopy(self.whole_config)).state_dict()
        shapes = {self._name_of(key): tuple(tensor.shape) for key, tensor in tensors.items()}
        return {name: shape for name, shape in shapes.items() if name.startswith(CARRIED)}

    def read_whole(self, name: str) -> Tensor:
        """Return the whole of one of the `frozen_tensors`."""
        shape = self.frozen_tensors[name]
        return self.read(name, shape, whole_box(shape))

    # The vision tower

    def _open_vision(self, processor_kwargs: dict[str, Any]) -> VisionProcessor | None:
        family = self.family.vision
        if family is None:
            return None
        return VisionProcessor(family, self.whole_config, self.folder, self.tokenizer, processor_kwargs)

    @cached_property
    def tower_tensors(self) -> dict[str, Shape]:
        """The shapes of the vision tower's tensors, which the weight map leaves out. A text model has none."""
        shapes = self.vision.tower_shapes() if self.vision else {}
        return {_TOWER + name: shape for name, shape in shapes.items()}

    def tower(self, dtype: torch.dtype) -> VisionTower:
        """Return the vision tower in this dtype, which all roles that start from this model share."""

        def read_state_dict() -> dict[str, Tensor]:
            return {name.removeprefix(_TOWER): self.read_whole(name) for name in self.tower_tensors}

        assert self.vision
        if dtype not in self._towers:
            self._towers[dtype] = VisionTower(self.vision, read_state_dict, dtype)
        return self._towers[dtype]

    # The token at which a reward model's score is read. `score_padding.py` has the reasons.

    @property
    def may_move_score(self) -> bool:
        """Whether the config is that of a model with no trained scalar head, whose score position is still free.

        It never is for a vision model that Transformers has no classifier for. This does not look at the weights, so it
        can be asked before they are downloaded.
        """
        if self.keeps_score_position or (self.vision and not self.classifier_class):
            return False
        classes = self.raw_config.get("architectures") or []
        is_language_model = all(str(name).endswith(("ForCausalLM", "ForConditionalGeneration")) for name in classes)
        return is_language_model and "value_head_prefix" not in self.raw_config  # OpenRLHF's key

    @property
    def gets_new_head(self) -> bool:
        """Whether a scalar head starts at zero, and so can be trained at whichever token Transformers reads it."""
        return self.may_move_score and not self.stored.scalar_head

    @cached_property
    def skipped_pad_id(self) -> int | None:
        """The token that a reward model leaves off the end of a user's own ids, as its export does in Transformers."""
        if self.gets_new_head:
            return self.score_padding(new_head=True).pad_id
        return self.pad_id if self.raw_config.get(SKIPS_PAD) else None

    def score_padding(self, new_head: bool) -> ScorePadding:
        """Return the pad with which Transformers scores a batch as we do, for a head that is new or came trained."""
        return choose_padding(self.tokenizer, self.pad_id, self.architecture.embedding_rows, new_head)


def open_with_tokenizer(config: Config, resumed_config: Path | None = None) -> Pretrained:
    """Open `model.path`, the model that a run trains, and refuse one that does not suit the run's settings.

    `resumed_config` is the actor's `config.json` in the checkpoint that the run resumes from, if any.
    """
    use_family_file(config.model.family)
    seed = config.trainer.seed if config.model.random_weights else None
    model = Pretrained(str(config.model.path), "model.path", seed, processor_kwargs=config.model.processor_kwargs)
    if not model.vision:
        for key in _VISION_SETTINGS:
            if config.get(key) != DEFAULTS[key]:
                raise UserError(f"{key} would have no effect, because {model.name} reads only text. Leave it out.")
    if model.tokenizer is None:
        raise UserError(f"model.path={model.name}: it has no tokenizer. Save the model's own beside it.")
    if config.model.chat_template and config.data.apply_chat_template:
        given = config.model.chat_template
        is_text = config.model.chat_template_is_text
        label = "model.chat_template" if is_text else f"model.chat_template={given}"
        with about(label):
            model.replace_chat_template(given if is_text else read_chat_template(given))
            check_chat_template(model.tokenizer, config.data.chat_template_kwargs or {}, label)
    if config.data.apply_chat_template and model.tokenizer.chat_template:
        model.add_eos_ids(ChatTemplate.of(model.tokenizer).end_of_turn_ids(model.eos_ids))
    if config.generates:
        _check_stop_ids(model, config.rollout)
    if config.is_online:
        model.special_stop_ids = _special_stop_ids(model, config.rollout)
    if config.has(Part.REWARD_MODEL):
        model.keeps_score_position = resumed_config is not None and SKIPS_PAD not in read_json(resumed_config)
        if model.may_move_score:
            model.pad_id = model.score_padding(new_head=True).pad_id  # the head learns where its export is read
    return model


def _check_stop_ids(model: Pretrained, rollout: RolloutConfig) -> None:
    """Refuse a token id in `rollout.stop` that the model cannot sample."""
    for token_id in rollout.stop_token_ids:
        if token_id >= model.vocab_size:
            raise UserError(
                f"rollout.stop has the token id {token_id}, and those of {model.name} are 0 to {model.vocab_size - 1}. "
                f"""If it is meant as text, put it in quotes: 'rollout.stop=["{token_id}"]'."""
            )


def _special_stop_ids(model: Pretrained, rollout: RolloutConfig) -> frozenset[int]:
    """Return the special tokens that `rollout.stop` names by id or by text. They end a turn, as an EOS does."""
    return frozenset(
        token_id
        for token_id, text in special_tokens_of(model.tokenizer).items()
        if token_id in rollout.stop_token_ids or text in rollout.stop_strings
    )
