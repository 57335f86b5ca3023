"""Building a task: each of the parts that `config/tasks.py` lists for it, from the run's settings and inputs."""

from functools import cached_property
from importlib import import_module

from megarlhf.algorithms.kl import KLController
from megarlhf.config.schema import Config
from megarlhf.config.tasks import Part
from megarlhf.engine.roles import Actor, Critic, RewardModel
from megarlhf.episodes.runner import EpisodeRunner
from megarlhf.planning.placement import generation_layout
from megarlhf.rollout.engine import HybridEngine
from megarlhf.rollout.sampling import SamplingParams
from megarlhf.run.identity import own_reference, starts_as_teacher
from megarlhf.run.inputs import Inputs
from megarlhf.run.role_loading import build_role
from megarlhf.tasks.parts.actor import ActorTrainer
from megarlhf.tasks.parts.advantage_estimator import AdvantageEstimator
from megarlhf.tasks.parts.critic import CriticTrainer, NoCritic, ValueLoss
from megarlhf.tasks.parts.generator import Generator
from megarlhf.tasks.parts.group_filter import GroupFilter, NoGroupFilter
from megarlhf.tasks.parts.kl_penalty import KLPenalty, OfflineKLPenalty
from megarlhf.tasks.parts.partial_rollouts import PartialRollouts
from megarlhf.tasks.parts.ppo_loss import OfflinePPOLoss, PPOLoss
from megarlhf.tasks.parts.ranking_loss import DPOLoss, RewardModelLoss
from megarlhf.tasks.parts.reference import NoReference, Reference
from megarlhf.tasks.parts.reference_cache import CachedReference
from megarlhf.tasks.parts.rewards import LoggedRewards, RolloutRewards
from megarlhf.tasks.parts.role_trainer import RoleTrainer
from megarlhf.tasks.parts.sft_loss import SFTLoss
from megarlhf.tasks.parts.teacher import Teacher
from megarlhf.tasks.parts.validator import PolicyValidator, RewardModelValidator, Validator
from megarlhf.tasks.task import Task


class Parts:
    """Has a property for each `Part`, of the same name, which builds it on first use.

    Building a role creates process groups, so all ranks must use the properties in the same order.
    """

    def __init__(self, config: Config, inputs: Inputs) -> None:
        self._config = config
        self._inputs = inputs
        self.trainers: dict[str, RoleTrainer] = {}  # of the roles that are trained, by the key of their settings

    def build_task(self) -> Task:
        """Return the task that `config.task` names, with its parts."""
        spec = self._config.task_spec
        module_name, class_name = spec.class_path.rsplit(".", 1)
        task_class = getattr(import_module(f"megarlhf.tasks.{module_name}"), class_name)
        validator = self.validator
        return task_class(validator, **{part.value: getattr(self, part) for part in Part if part in spec.parts})

    @cached_property
    def actor(self) -> ActorTrainer:
        config = self._config
        role = build_role(Actor, self._inputs.models["actor"], "actor", config)
        waiting_steps = config.trainer.critic_warmup if config.has(Part.CRITIC) else 0
        self.trainers["actor"] = RoleTrainer("actor", role, config, self._inputs.batches, waiting_steps)
        # Reinforcement learning trains the policy that samples; DPO and SFT train the plain softmax.
        temperature = config.rollout.temperature if config.has(Part.GENERATOR, Part.OFFLINE_PPO_LOSS) else 1.0
        starts_as_reference = own_reference(self._inputs.models) is None
        return ActorTrainer(role, self.trainers["actor"], temperature, starts_as_reference, config)

    @cached_property
    def reward_model(self) -> RoleTrainer:
        # A reward model that is being trained takes the actor's place in the settings, metrics and checkpoints.
        self.trainers["actor"] = RoleTrainer("actor", self._reward_model_role, self._config, self._inputs.batches)
        return self.trainers["actor"]

    @cached_property
    def critic(self) -> CriticTrainer | NoCritic:
        if "critic" not in self._inputs.models:
            return NoCritic()
        config = self._config
        role = build_role(Critic, self._inputs.models["critic"], "critic", config)
        self.trainers["critic"] = RoleTrainer("critic", role, config, self._inputs.batches)
        shares_ranks = not role.rank_group.is_disjoint_from(self.actor.role.rank_group)
        loss = ValueLoss(role, config)
        return CriticTrainer(role, self.trainers["critic"], loss, shares_ranks)

    @cached_property
    def generator(self) -> Generator:
        return build_generator(self._config, self.actor.role, self._inputs.episodes, self.partial_rollouts)

    @cached_property
    def partial_rollouts(self) -> PartialRollouts:
        """The unfinished groups that the generator, the group filter and checkpoints share. Most runs have none."""
        return PartialRollouts(self._config, self._inputs.batches, self._inputs.episodes)

    @cached_property
    def rewards(self) -> RolloutRewards:
        assert self._inputs.rewards
        if self._config.rollout.tokens_per_step:
            self._inputs.rewards.set_full_batch_size(self._config.prompts_per_round * self._config.rollout.n)
        return RolloutRewards(self._inputs.rewards)

    @cached_property
    def group_filter(self) -> GroupFilter | NoGroupFilter:
        if not self._config.filters_groups:
            return NoGroupFilter()
        inputs = self._inputs
        return GroupFilter(
            self.generator, self.partial_rollouts, self.rewards, inputs.train, inputs.batches, self._config
        )

    @cached_property
    def teacher(self) -> Teacher:
        config = self._config
        role = build_role(Actor, self._inputs.models["teacher"], "teacher", config)
        return Teacher(role, self.actor, starts_as_teacher(config, self._inputs.models), config)

    @cached_property
    def logged_rewards(self) -> LoggedRewards:
        return LoggedRewards(self._config.algorithm, self._inputs.rewards)

    @cached_property
    def reference(self) -> Reference | NoReference:
        if not self.lazy_reference:
            return NoReference()
        self.lazy_reference.role  # noqa: B018 (loaded now, so that a lack of memory shows before the first step)
        return self.lazy_reference

    @cached_property
    def cached_reference(self) -> CachedReference:
        assert self.lazy_reference
        fingerprint = self._inputs.models["ref"].fingerprint
        cache = CachedReference(self.lazy_reference, fingerprint, self.actor.temperature, self._config)
        cache.prepare(self._inputs.train, self._inputs.batches.used_rows())
        return cache

    @cached_property
    def kl_controller(self) -> KLController:
        return KLController(self._config.algorithm.kl_ctrl)

    @cached_property
    def kl_penalty(self) -> KLPenalty:
        return KLPenalty(self.kl_controller, self.actor, self._config)

    @cached_property
    def offline_kl_penalty(self) -> OfflineKLPenalty:
        return OfflineKLPenalty(self.kl_controller, self._config.algorithm.offline.kl_in_reward)

    @cached_property
    def advantage_estimator(self) -> AdvantageEstimator:
        return AdvantageEstimator(self._config)

    @cached_property
    def ppo_loss(self) -> PPOLoss:
        return PPOLoss(self.actor, self._config)

    @cached_property
    def offline_ppo_loss(self) -> OfflinePPOLoss:
        return OfflinePPOLoss(self.actor, self.offline_kl_penalty, self._config)

    @cached_property
    def sft_loss(self) -> SFTLoss:
        return SFTLoss(self.actor, self._config)

    @cached_property
    def dpo_loss(self) -> DPOLoss:
        return DPOLoss(self.actor, self._config.algorithm)

    @cached_property
    def ranking_loss(self) -> RewardModelLoss:
        return RewardModelLoss(self._reward_model_role, self._config.algorithm)

    @cached_property
    def validator(self) -> Validator:
        """The validator that every task has."""
        config = self._config
        if config.has(Part.REWARD_MODEL):
            return RewardModelValidator(self._reward_model_role, config.algorithm.ranking_loss)
        generator = self.generator if config.generates else None
        rewards = self._inputs.rewards if config.has(Part.REWARDS) or config.names_a_reward else None
        teacher = self.teacher if config.has(Part.TEACHER) else None
        return PolicyValidator(self.actor, generator, self.lazy_reference, teacher, rewards, config)

    @cached_property
    def _reward_model_role(self) -> RewardModel:
        return build_role(RewardModel, self._inputs.models["actor"], "actor", self._config)

    @cached_property
    def lazy_reference(self) -> Reference | None:
        """The reference that the step, the cache and validation share, if the run has one. It is not loaded yet."""
        if "ref" not in self._inputs.models:
            return None
        return Reference(lambda: build_role(Actor, self._inputs.models["ref"], "ref", self._config), self.actor)


def build_generator(
    config: Config, role: Actor, episodes: EpisodeRunner | None, partial_rollouts: PartialRollouts | None = None
) -> Generator:
    """Return the generator that samples from an actor as `rollout.*` says."""
    rollout = config.rollout
    layout = generation_layout(config, role.pretrained.architecture, len(role.rank_group.ranks))
    max_prefill_tokens = config.actor.ppo_max_token_len_per_gpu  # prefill packs like a micro-batch
    engine = HybridEngine(
        role, layout.tp, rollout.gpu_memory_utilization, rollout.max_num_seqs, max_prefill_tokens, layout.ep
    )
    sampling = SamplingParams(
        n=rollout.n,
        max_tokens=config.data.max_response_length,
        temperature=rollout.temperature,
        top_k=rollout.top_k,
        top_p=rollout.top_p,
        seed=config.trainer.seed,
        stop=rollout.stop_strings,
        stop_token_ids=rollout.stop_token_ids,
    )
    reads_all_texts = bool(config.reward.model.path or config.reward.judge or config.trainer.save_rollouts)
    return Generator(role, engine, sampling, episodes, partial_rollouts, reads_all_texts)
