"""All that can be checked before a policy's weights load; then, roles from their settings."""

import logging
from dataclasses import dataclass

from megarlhf.config.schema import Config, RoleConfig, TrainedConfig
from megarlhf.data.order import Batches
from megarlhf.data.prompts import Prompt, load_prompts
from megarlhf.engine.builders import AnyRole
from megarlhf.errors import UserError
from megarlhf.models.pretrained import Pretrained
from megarlhf.monitoring.recorder import refuse_used_folder
from megarlhf.parallel.layout import Layout, divisors
from megarlhf.parallel.world import world
from megarlhf.rewards.classifier import ClassifierScorer
from megarlhf.rewards.function import FunctionScorer
from megarlhf.rewards.scoring import Scorer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    models: dict[str, Pretrained]  # by role
    train: list[Prompt]
    val: list[Prompt]
    batches: Batches
    scorer: Scorer


def read_inputs(config: Config) -> Inputs:
    """The cheap checks come first, then the download of weights, and last the loading of a reward model."""
    refuse_used_folder(config.trainer.output_dir)
    models = _open_models(config)
    policy = models["actor"]
    train = load_prompts(config.data, "train_files", policy.tokenizer, policy.vocab_size)
    val = load_prompts(config.data, "val_files", policy.tokenizer, policy.vocab_size) if config.data.val_files else []
    longest = max(len(prompt.ids) for prompt in train + val) + config.data.max_response_length
    if longest > policy.config.max_position_embeddings and policy.config.rope_parameters["rope_type"] == "default":
        log.warning(
            "A prompt and response may reach %d tokens, and the model was made for %d. Lower data.max_response_length.",
            *(longest, policy.config.max_position_embeddings),
        )
    batches = Batches(len(train), config)
    if config.trainer.critic_warmup >= batches.steps:
        log.warning("trainer.critic_warmup covers all %d steps, so the actor will not learn.", batches.steps)

    function = None if config.reward.model.path else FunctionScorer(config.reward.function, train + val)
    policy.weight_map("policy")
    if "critic" in models:
        models["critic"].weight_map("value")
    scorer = function or ClassifierScorer(config.reward.model, world().dtype(config.model.dtype))
    return Inputs(models, train, val, batches, scorer)


def build_role(kind: type[AnyRole], name: str, config: Config, inputs: Inputs) -> AnyRole:
    settings = config.roles()[name]
    training = settings if isinstance(settings, TrainedConfig) else None
    dtype, budget = world().dtype(config.model.dtype), settings.ppo_max_token_len_per_gpu
    return kind(inputs.models[name], _layout(settings), dtype, budget, settings.offload, training)


def _layout(role: RoleConfig) -> Layout:
    return Layout(role.parallel.tp, role.parallel.pp, sequence_parallel=role.parallel.sequence_parallel)


def _open_models(config: Config) -> dict[str, Pretrained]:
    seed = config.trainer.seed if config.model.random_weights else None
    policy = Pretrained(str(config.model.path), "model.path", seed)
    if policy.tokenizer is None:
        raise UserError(f"model.path={policy.name}: it has no tokenizer. Save the model's own beside it.")
    models = dict.fromkeys(config.roles(), policy)
    if "critic" in models and config.critic.model.path not in (None, config.model.path):
        critic = models["critic"] = Pretrained(str(config.critic.model.path), "critic.model.path", seed)
        words = policy.tokenizer.get_vocab().items()
        if critic.vocab_size < policy.vocab_size or (critic.tokenizer and words - critic.tokenizer.get_vocab().items()):
            raise UserError(
                f"critic.model.path={critic.name}: its vocabulary is not the actor's, and it is to read the actor's "
                "token ids. Choose a model with the same tokenizer."
            )
    ranks = world().size
    for name, role in config.roles().items():
        _layout(role).check(ranks, models[name].architecture.layers, f"{name}.parallel")
    if ranks % config.rollout.tp:
        valid = ", ".join(map(str, divisors(ranks)))
        raise UserError(f"rollout.tp={config.rollout.tp} does not divide the {ranks} ranks. Choose from: {valid}.")
    return models
