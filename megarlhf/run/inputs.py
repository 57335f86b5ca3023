"""A run's inputs: its data, rewards, tools and starting models, checked before the actor's weights load."""

import logging
from dataclasses import dataclass, replace

from megarlhf.algorithms.checks import check_algorithm_functions
from megarlhf.config.roles import REWARD_ROLE, roles_of
from megarlhf.config.schema import Config
from megarlhf.config.sections.algorithm import check_horizon
from megarlhf.config.tasks import Part
from megarlhf.data.order import Batches
from megarlhf.data.table import ExampleTable
from megarlhf.episodes.runner import EpisodeRunner
from megarlhf.models.pretrained import Pretrained, open_with_tokenizer
from megarlhf.parallel.world import host_memory, world
from megarlhf.planning.lengths import Lengths
from megarlhf.planning.machine import Machine
from megarlhf.planning.plan import Plan
from megarlhf.planning.report import announce
from megarlhf.rewards.function import FunctionScorer
from megarlhf.rewards.managers import build_manager
from megarlhf.rewards.scoring import Rewards
from megarlhf.run.checkpoint_format import Checkpoint
from megarlhf.run.datasets import DataFiles, check_splits, refuse_unusable
from megarlhf.run.identity import Identity, identity_of_run, starts_as_teacher
from megarlhf.run.role_loading import load_reward_model, open_reward_model, open_roles
from megarlhf.weights.weight_map import WeightMap

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    """What a run starts from."""

    models: dict[str, Pretrained]  # the starting model of `actor` and any `critic`, `ref` and `teacher`, not loaded
    train: ExampleTable
    val: ExampleTable  # empty without validation data
    batches: Batches  # which rows of `train` each step takes
    rewards: Rewards | None
    episodes: EpisodeRunner | None
    identity: Identity  # what a resumed run must have in common with its checkpoint


def read_inputs(config: Config, resumed: Checkpoint | None = None) -> Inputs:
    """Read and check a run's inputs. Cheap checks come first, then downloads, and last the reward model's weights."""
    sync_errors = world().sync_errors  # if any rank fails, all raise the same error
    sync_errors(lambda: check_algorithm_functions(config))
    resumed_model_config = resumed.folder / "actor/huggingface/config.json" if resumed else None
    policy = sync_errors(lambda: open_with_tokenizer(config, resumed_model_config))

    with DataFiles(config) as files:
        files.resolve_auto_settings()
        models = sync_errors(lambda: open_roles(config, policy))
        reward_manager = None
        reward_function = None
        if config.uses_rewards:
            reward_manager = sync_errors(lambda: build_manager(config))
            if config.uses_reward_function:
                reward_function = sync_errors(lambda: FunctionScorer(config.reward))
        episodes = files.open_episodes(policy)
        check_prompt = reward_function.check if reward_function else None
        splits = files.read(policy.codec, check_prompt, tools=episodes.tool_schemas if episodes else ())
        data_fingerprint = files.fingerprint()
    check_splits(splits, config)
    tables = {split.key: split.table for split in splits}
    train = tables.get("data.train_files", ExampleTable())
    val = tables.get("data.val_files", ExampleTable())
    batches = Batches(len(train), config)
    sync_errors(lambda: _check_sizes(config, policy, train, val, batches))

    roles = roles_of(config)
    weight_maps = sync_errors(
        lambda: {name: model.weight_map(roles[name].purpose, True) for name, model in models.items()}
    )
    sharded_reward_model = open_reward_model(config) if REWARD_ROLE in roles else None
    if sharded_reward_model:
        weight_maps[REWARD_ROLE] = sharded_reward_model.weight_map("reward")
    if REWARD_ROLE in roles and policy.vision and not (sharded_reward_model and sharded_reward_model.vision):
        log.warning("The reward model reads only text, so it scores responses without their prompts' images.")
    if config.trains:
        sync_errors(lambda: _log_memory_plan(config, weight_maps, train))

    reward_model = load_reward_model(config, sharded_reward_model) if REWARD_ROLE in roles else None
    rewards = None
    if reward_manager is not None:
        rewards = Rewards(reward_manager, reward_function, reward_model, has_env=bool(episodes and config.rollout.env))
    identity = identity_of_run(config, models, data_fingerprint, len(train))
    if config.has(Part.TEACHER) and not config.has(Part.REWARDS) and starts_as_teacher(config, models):
        log.warning("teacher.path is the starting model itself, which has nothing to teach it. Name another model.")
    return Inputs(models, train, val, batches, rewards, episodes, identity)


def read_inputs_of_other_model(config: Config, inputs: Inputs) -> Inputs:
    """Return an evaluation's inputs for the model of `config`: its own prompts and episodes, and the same rewards."""
    policy = world().sync_errors(lambda: open_with_tokenizer(config))
    models = world().sync_errors(lambda: open_roles(config, policy))
    world().sync_errors(lambda: policy.weight_map("policy"))
    with DataFiles(config) as files:
        episodes = files.open_episodes(policy)
        splits = files.read(policy.codec, None, tools=episodes.tool_schemas if episodes else ())
    refuse_unusable(splits, config)
    return replace(inputs, models=models, val=splits[0].table, episodes=episodes)


def _check_sizes(config: Config, policy: Pretrained, train: ExampleTable, val: ExampleTable, batches: Batches) -> None:
    """Check the settings that can only be judged once the data's lengths and number of rows are known."""
    longest_prompt = max(table.prompt_lengths().max(initial=0) for table in (train, val))
    longest_sequence = longest_prompt + config.data.max_response_length
    context_length = policy.config.max_position_embeddings
    if longest_sequence > context_length and policy.config.rope_parameters["rope_type"] == "default":
        log.warning(
            "A prompt and response may reach %d tokens, and the model was made for %d. Lower data.max_response_length.",
            longest_sequence,
            context_length,
        )
    if config.trains and config.trainer.critic_warmup >= batches.most_steps > 0:
        log.warning("trainer.critic_warmup covers all %d steps, so the actor will not learn.", batches.steps)
    if config.has(Part.OFFLINE_KL_PENALTY) and not config.is_online:
        check_horizon(config, config.data.train_batch_size * int(train.group_sizes().max()))


def _log_memory_plan(config: Config, weight_maps: dict[str, WeightMap], train: ExampleTable) -> None:
    """Have rank 0 log the planner's estimate of the run's memory, with a warning if it will not fit."""
    job = world()
    if job.rank == 0:
        machine = Machine(job.size, job.local_size, job.total_memory(), host_memory(), job.device.type)
        lengths = Lengths.of_rows(config, train.prompt_lengths(), train.response_lengths(), train.group_sizes())
        announce(Plan.of(config, weight_maps, machine, job.dtype(config.model.dtype).itemsize, lengths))
