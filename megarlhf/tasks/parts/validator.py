"""Validation: of a language model, on logged responses and on its own samples; and of a reward model."""

from dataclasses import asdict, dataclass, field, replace
from statistics import fmean
from typing import Protocol

import torch
from torch import Tensor

from megarlhf.algorithms.ragged import Ragged
from megarlhf.config.schema import Config
from megarlhf.config.sections.rollout import ValidationConfig
from megarlhf.config.tasks import Part
from megarlhf.data.examples import Example
from megarlhf.data.group import Group, stored_log_probs, trained_lengths
from megarlhf.engine.roles import RewardModel
from megarlhf.monitoring import quality
from megarlhf.rewards.scoring import Rewards
from megarlhf.tasks.batch import Metrics
from megarlhf.tasks.parts.actor import ActorTrainer
from megarlhf.tasks.parts.generator import Generator
from megarlhf.tasks.parts.reference import Reference
from megarlhf.tasks.parts.teacher import Teacher


@dataclass(frozen=True)
class ValidationResult:
    """A validation's metrics, which are logged as `val/<name>`, and the responses that it sampled, if any."""

    metrics: Metrics
    sampled: list[Example] = field(default_factory=list)
    scores: Tensor | None = None  # of each sampled response


class Validator(Protocol):
    """Measures the trained model on the validation data."""

    def validate(self, examples: list[Example]) -> ValidationResult:
        """Measure the model as it is now. A run passes the same examples every time."""


class PolicyValidator:
    """Validates a language model. It samples if it has a generator, and scores the samples if it has rewards."""

    def __init__(
        self,
        actor: ActorTrainer,
        generator: Generator | None,
        reference: Reference | None,
        teacher: Teacher | None,
        rewards: Rewards | None,
        config: Config,
    ) -> None:
        self._actor = actor
        self._generator = generator
        self._reference = reference
        self._teacher = teacher
        self._rewards = rewards
        self._config = config
        self._ref_log_probs_of_logged: Tensor | None = None

    def validate(self, examples: list[Example]) -> ValidationResult:
        """Measure the actor on the logged responses of the examples that have some, and on fresh samples."""
        logged = [example for example in examples if example.texts]
        metrics = self._measure_logged(logged) if logged else {}
        if not self._generator:
            return ValidationResult(metrics)
        of_samples = measure_samples(examples, self._generator, self._rewards, self._config.rollout.val_kwargs)
        if self._reference:
            metrics["kl"] = self._kl_of_samples(of_samples.sampled, self._reference)
        if self._teacher:
            metrics["teacher_kl"] = self._kl_to_teacher(of_samples.sampled, self._generator, self._teacher)
        return replace(of_samples, metrics=metrics | of_samples.metrics)

    def _measure_logged(self, examples: list[Example]) -> Metrics:
        """Return how likely the best responses are, and whether the policy has moved towards the preferred ones."""
        groups = [example.group for example in examples]
        ragged = Ragged(trained_lengths(groups))
        log_likelihoods = ragged.sum_by_response(self._actor.log_probs(groups))
        is_best = torch.tensor([index in example.best() for example in examples for index in range(len(example.texts))])
        metrics = {"nll": float(-log_likelihoods[is_best].sum() / ragged.lengths[is_best].sum())}

        if self._reference and any(example.wins for example in examples):
            ref_log_likelihoods = log_likelihoods
            if not self._actor.equals_reference:
                ref_log_likelihoods = ragged.sum_by_response(self._ref_log_probs_once(groups, self._reference))
            algorithm = self._config.algorithm
            implicit_rewards = algorithm.dpo_beta * (log_likelihoods - ref_log_likelihoods)
            loss_name = algorithm.ranking_loss if self._config.has(Part.DPO_LOSS) else None
            metrics |= quality.agreement_with_preferences(examples, implicit_rewards, loss_name)
        return metrics

    def _ref_log_probs_once(self, groups: list[Group], reference: Reference) -> Tensor:
        """Return the reference's log-probs of the logged responses, which are the same in every validation."""
        if self._ref_log_probs_of_logged is None:
            self._ref_log_probs_of_logged = reference.log_probs(groups, self._actor.temperature).double()
        return self._ref_log_probs_of_logged

    def _kl_of_samples(self, sampled: list[Example], reference: Reference) -> float:
        """Return the mean log-ratio of the sampled tokens to the reference."""
        if self._actor.equals_reference:
            return 0.0
        groups = [example.group for example in sampled]
        ref_log_probs = reference.log_probs(groups, self._config.rollout.val_kwargs.temperature or 1.0)
        return float((torch.from_numpy(stored_log_probs(groups)) - ref_log_probs).double().mean())

    def _kl_to_teacher(self, sampled: list[Example], generator: Generator, teacher: Teacher) -> float:
        """Return the KL per token that training lowers, on the validation prompts.

        Only responses that are sampled as in training estimate it. If validation's own are not, as greedy ones are
        not, each prompt gets one more.
        """
        if teacher.equals_actor:
            return 0.0
        training = generator.sampling
        settings = self._config.rollout.val_kwargs
        if any(getattr(settings, name) != getattr(training, name) for name in ("temperature", "top_k", "top_p")):
            sampled = generator.sample(sampled, replace(training, n=1)).examples
        groups = [example.group for example in sampled]
        return float((torch.from_numpy(stored_log_probs(groups)) - teacher.log_probs(groups)).mean())


def measure_samples(
    examples: list[Example], generator: Generator, rewards: Rewards | None, settings: ValidationConfig
) -> ValidationResult:
    """Sample, score and measure responses. Every call draws the same noise, so results differ by the model alone."""
    sampling = replace(generator.sampling, **asdict(settings))
    if not sampling.temperature:
        sampling = replace(sampling, n=1)  # greedy responses would all be the same
    sampled, rollout, episode_metrics = generator.sample(examples, sampling)
    num_responses = len(rollout.truncated)
    metrics = {
        "responses": num_responses,
        "response_length": sum(len(ids) for group in rollout.groups for ids in group.responses) / num_responses,
        "clip_ratio": fmean(is_cut for example in sampled for is_cut in example.truncated),
        "entropy": float(-rollout.log_probs.double().mean()),
        # Timings would be the only validation metrics that differ between two runs.
        **{tag: value for tag, value in episode_metrics.items() if not tag.startswith("perf/")},
    }

    scores = None
    if rewards:
        scored = rewards.score_for_validation(sampled)
        scores = scored.scores
        metrics |= scored.metrics | scored.by_source(sampled)
        metrics["score"] = float(scores.mean())
        metrics["reward_length_correlation"] = quality.length_correlation(sampled, scores)
    metrics |= quality.variety(sampled) | quality.overlap_with_references(sampled)
    return ValidationResult(metrics, sampled, scores)


class RewardModelValidator:
    """Validates a reward model by how well its scores agree with held-out preferences."""

    def __init__(self, role: RewardModel, ranking_loss: str) -> None:
        self._role = role
        self._ranking_loss = ranking_loss

    def validate(self, examples: list[Example]) -> ValidationResult:
        """Score the examples' responses, and compare the scores with their preferences and their lengths."""
        scores = self._role.forward([example.group for example in examples], self._role.head())
        metrics = quality.agreement_with_preferences(examples, scores, self._ranking_loss)
        metrics["reward_length_correlation"] = quality.length_correlation(examples, scores)
        return ValidationResult(metrics)
