"""Online PPO with a KL penalty. Every rank runs these same lines on the same batch."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch

from megarlhf.algorithms.advantages import explained_variance, gae, token_rewards, without_critic
from megarlhf.algorithms.kl import KLController, estimate_kl
from megarlhf.algorithms.schedule import learning_rate
from megarlhf.config.schema import Config, TrainedConfig
from megarlhf.data.order import mini_batches
from megarlhf.engine.builders import Actor, Critic
from megarlhf.engine.role import Head, Loss, Role
from megarlhf.monitoring.speed import forward_flops, peak_flops, timed
from megarlhf.parallel.world import world
from megarlhf.rewards.scoring import Scored, score_responses
from megarlhf.rollout.engine import HybridEngine, Rollout
from megarlhf.rollout.sampling import Sampling
from megarlhf.trainers.objectives import Experience, actor_loss, critic_loss
from megarlhf.trainers.setup import Inputs, build_role
from megarlhf.trainers.summaries import describe_rollout, response_records

Metrics = dict[str, float]


class PPO:
    def __init__(self, config: Config, inputs: Inputs) -> None:
        self.config, self.inputs, self.policy = config, inputs, inputs.models["actor"]
        self.actor = build_role(Actor, "actor", config, inputs)
        self.critic = build_role(Critic, "critic", config, inputs) if "critic" in config.roles() else None
        self.reference = build_role(Actor, "ref", config, inputs) if "ref" in config.roles() else None
        rollout, budget = config.rollout, config.actor.ppo_max_token_len_per_gpu
        self.engine = HybridEngine(self.actor, rollout.tp, rollout.gpu_memory_utilization, rollout.max_num_seqs, budget)
        self.sampling = Sampling(
            rollout.n,
            config.data.max_response_length,
            rollout.temperature,
            rollout.top_k,
            rollout.top_p,
            config.trainer.seed,
        )
        self.kl_control = KLController(config.algorithm.kl_ctrl)

    def step(self, step: int) -> tuple[Metrics, Iterator[dict[str, Any]]]:
        """Returns the step's metrics, and a record of each response."""
        metrics: Metrics = {}
        prompts = [self.inputs.train[row] for row in self.inputs.batches.rows(step)]
        with timed(metrics, "step"):
            with timed(metrics, "gen"):
                rollout = self.engine.generate([prompt.ids for prompt in prompts], replace(self.sampling, step=step))
            with timed(metrics, "reward"):
                scored = score_responses(self.inputs.scorer, self.policy, prompts, rollout.groups)
            batch = self._evaluate(rollout, metrics)
            with timed(metrics, "adv"):
                self._estimate_advantages(batch, scored, metrics)
            if self.critic:
                with timed(metrics, "update_critic"):
                    metrics |= self._update_critic(self.critic, batch, step)
            if step > self.config.trainer.critic_warmup:
                with timed(metrics, "update_actor"):
                    metrics |= self._update_actor(batch, step)
        metrics |= describe_rollout(rollout, scored) | self._speed(rollout, metrics)
        return metrics, response_records(prompts, rollout, scored)

    def validate(self) -> Metrics:
        """Every validation draws the same noise, so that scores differ by the model alone."""
        metrics: Metrics = {}
        prompts, settings = self.inputs.val, self.config.rollout.val_kwargs
        sampling = replace(self.sampling, temperature=settings.temperature, n=settings.n if settings.temperature else 1)
        with timed(metrics, "testing"):
            rollout = self.engine.generate([prompt.ids for prompt in prompts], sampling)
            scored = score_responses(self.inputs.scorer, self.policy, prompts, rollout.groups)
        metrics |= {f"val/reward/{name}": value for name, value in scored.extras.items()}
        return metrics | {"val/score": float(scored.scores.mean()), "val/responses": len(scored.scores)}

    def _evaluate(self, rollout: Rollout, metrics: Metrics) -> Experience:
        """What the actor, the reference and the critic make of each token, before any update."""
        batch = Experience(rollout.groups)

        def log_probs(role: Actor) -> torch.Tensor:
            return role.forward(batch.groups, role.head(self.sampling.temperature)).double()

        with timed(metrics, "old_log_prob"):
            old = batch.columns["old_log_probs"] = log_probs(self.actor)
        gap = (old.exp() - rollout.log_probs.exp()).abs()
        metrics["training/rollout_probs_diff_mean"] = float(gap.mean())
        metrics["training/rollout_probs_diff_max"] = float(gap.max())
        if self.reference:
            with timed(metrics, "ref"):  # until its first update the actor is the reference, and KL is exactly 0
                ref = batch.columns["ref_log_probs"] = log_probs(self.reference) if self.actor.updates else old
            metrics["actor/ref_kl"] = float((old - ref).mean())
        if self.critic:
            with timed(metrics, "values"):
                batch.columns["values"] = self.critic.forward(batch.groups, self.critic.head()).double()
        return batch

    def _estimate_advantages(self, batch: Experience, scored: Scored, metrics: Metrics) -> None:
        algorithm, columns, coef = self.config.algorithm, batch.columns, self.kl_control.coef
        kl = torch.zeros_like(columns["old_log_probs"])
        if algorithm.kl_ctrl.kl_coef:
            kl = estimate_kl(columns["old_log_probs"], columns["ref_log_probs"], algorithm.kl_penalty)
            metrics |= {"actor/reward_kl_penalty": float(kl.mean()), "actor/reward_kl_penalty_coeff": coef}
            if self.actor.updates or not self.config.trainer.critic_warmup:  # a frozen actor cannot be steered
                self.kl_control.update(float(kl.mean()), len(scored.scores))
        rewards = token_rewards(scored.scores, coef * kl, batch.ragged)
        metrics["critic/rewards/mean"] = float(rewards.sum()) / len(scored.scores)
        if self.critic:
            values = columns["values"]
            columns["advantages"], columns["returns"] = gae(
                rewards, values, batch.ragged, algorithm.gamma, algorithm.lam
            )
            metrics["critic/vf_explained_var"] = explained_variance(values, columns["returns"])
        else:
            columns["advantages"] = without_critic(algorithm.adv_estimator, rewards, batch.ragged, algorithm.gamma)

    def _update_critic(self, critic: Critic, batch: Experience, step: int) -> Metrics:
        settings = self.config.critic
        lr = learning_rate(settings.optim, step, self.inputs.batches.steps)
        return self._update("critic", critic, critic.head(), lambda mini: critic_loss(mini, settings), batch, step, lr)

    def _update_actor(self, batch: Experience, step: int) -> Metrics:
        settings, waited, before = self.config.actor, self.config.trainer.critic_warmup, self.actor.updates
        lr = learning_rate(settings.optim, step - waited, self.inputs.batches.steps - waited)

        def loss(mini: Experience) -> Loss:
            return actor_loss(mini, settings, on_policy=self.actor.updates == before)

        head = self.actor.head(self.sampling.temperature, entropy=True)
        return self._update("actor", self.actor, head, loss, batch, step, lr)

    def _update(
        self,
        name: str,
        role: Role,
        head: Head,
        loss: Callable[[Experience], Loss],
        batch: Experience,
        step: int,
        lr: float,
    ) -> Metrics:
        """An optimizer step for each mini-batch of each epoch. Returns the means of their metrics."""
        settings: TrainedConfig = self.config.get(name)
        order = mini_batches(
            len(batch.groups), settings.ppo_mini_batch_size, settings.ppo_epochs, self.sampling.seed, step
        )
        with role.training():
            results = [role.update(mini.groups, head, loss(mini), lr) for mini in map(batch.select, order)]
        return {f"{name}/{tag}": fmean(result[tag] for result in results) for tag in results[0]} | {f"{name}/lr": lr}

    def _speed(self, rollout: Rollout, metrics: Metrics) -> Metrics:
        seconds, ranks, model = metrics["timing_s/step"], world().size, self.actor.model
        tokens = sum(len(group.prompt) + len(response) for group in rollout.groups for response in group.responses)
        speed = {
            "perf/time_per_step": seconds,
            "perf/total_num_tokens": tokens,
            "perf/throughput": tokens / seconds / ranks,
        }
        if "timing_s/update_actor" in metrics:
            flops = 3 * self.config.actor.ppo_epochs * forward_flops(model.weight_map, rollout.groups)
            speed["perf/mfu/actor"] = flops / (metrics["timing_s/update_actor"] * ranks * peak_flops(model.dtype))
        return speed
