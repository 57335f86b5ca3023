"""Small runs that combine the policy losses, the aggregations and the modes of rollout correction."""

from unittest.mock import patch

from megarlhf.tasks.parts.actor import ActorTrainer
from megarlhf.tasks.parts.generator import Generator
from tests.support import cases
from tests.support.loss_masks import with_holes
from tests.support.processes import ROOT

EXAMPLE = ROOT / "examples/algorithm.py"
_COMMON = (
    "data.val_files=null data.train_batch_size=6 trainer.total_steps=2 actor.ppo_mini_batch_size=3 "
    "actor.optim.lr=3e-3 actor.optim.eps=1e-5 actor.ppo_max_token_len_per_gpu=48"
)
_ONLINE = "reward.workers=0 algorithm.kl_ctrl.kl_coef=0"
_CORRECTION = "algorithm.rollout_correction"
RUNS = {  # the task, and its settings
    "gspo_decoupled": (
        "ppo",
        f"{_ONLINE} actor.policy_loss=gspo actor.clip_ratio=0.02 actor.loss_agg_mode=seq-mean-token-sum-norm "
        f"actor.entropy_coeff=0.01 {_CORRECTION}.rollout_is=sequence {_CORRECTION}.rollout_is_threshold=1.2 "
        f"{_CORRECTION}.rollout_is_batch_normalize=true {_CORRECTION}.rollout_rs=token_k1,seq_mean_k3 "
        f"{_CORRECTION}.rollout_rs_threshold=0.75_1.4,0.023 {_CORRECTION}.rollout_token_veto_threshold=0.742",
    ),
    "reinforce_bypass": (
        "ppo",
        f"{_ONLINE} algorithm.adv_estimator={EXAMPLE}:length_weighted actor.loss_agg_mode=seq-mean-token-mean "
        f"{_CORRECTION}.bypass_mode=true {_CORRECTION}.loss_type=reinforce {_CORRECTION}.rollout_is=token "
        f"{_CORRECTION}.rollout_is_threshold=0.7_1.4 {_CORRECTION}.rollout_is_batch_normalize=true "
        f"{_CORRECTION}.rollout_rs=seq_max_k2 {_CORRECTION}.rollout_rs_threshold=0.2",
    ),
    "own_loss_bypass": (
        "ppo",
        f"{_ONLINE} algorithm.adv_estimator=rloo actor.policy_loss={EXAMPLE}:trust_region "
        f"actor.policy_loss_kwargs.max_drift=0.15 {_CORRECTION}.bypass_mode=true "
        f"{_CORRECTION}.rollout_rs=token_k3 {_CORRECTION}.rollout_rs_threshold=0.1",
    ),
    "sapo_offline": ("offline_ppo", "actor.policy_loss=sapo actor.tau_neg=2 algorithm.adv_estimator=grpo"),
    "cispo_offline": (
        "offline_ppo",
        f"actor.policy_loss=cispo algorithm.adv_estimator={EXAMPLE}:length_weighted actor.loss_agg_mode=token-sum",
    ),
}


def settings(name, zoo, folder):
    task, own = RUNS[name]
    base = cases.ppo_settings(zoo, folder) if task == "ppo" else cases.task_settings(task, zoo, folder)
    return [*base, *_COMMON.split(), *own.split()]


def run_with_a_poor_sampler(overrides, pause=False):
    """Run with holes in the sampled loss masks, as episodes have, and with errors in the sampler's log-probs.

    In fp32 the real sampler equals the trainer, and a correction outside bypass mode would have nothing to do.
    """
    as_examples, update = Generator._as_examples, ActorTrainer.update

    def examples_with_holes(*arguments, **options):
        return list(map(with_holes, as_examples(*arguments, **options)))

    def update_with_errors(actor, batch, objective, beside):
        if batch.is_sampled:
            batch.rollout_log_probs = batch.rollout_log_probs + 0.3 * batch.share.token_indices().sin()
        update(actor, batch, objective, beside)

    with (
        patch.object(Generator, "_as_examples", examples_with_holes),
        patch.object(ActorTrainer, "update", update_with_errors),
    ):
        if pause:
            cases.one_step(overrides)
        metrics, rollouts = cases.run(overrides)
    of_the_errors = "training/rollout_probs_diff"
    return [{tag: x for tag, x in line.items() if not tag.startswith(of_the_errors)} for line in metrics], rollouts
