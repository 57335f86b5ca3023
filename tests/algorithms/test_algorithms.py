import json
import math

import pytest
import torch

from megarlhf.algorithms.advantages import ADVANTAGE_ESTIMATORS, AdvantageInputs, whiten
from megarlhf.algorithms.equal_scores import merge_equal_scores, share_of_equal_groups
from megarlhf.algorithms.kl import KLController, estimate_kl
from megarlhf.algorithms.losses import clipped_value_loss, response_weights
from megarlhf.algorithms.policy_losses import POLICY_LOSSES, PolicyLossInputs
from megarlhf.algorithms.ragged import Ragged
from megarlhf.algorithms.returns import token_rewards
from megarlhf.algorithms.schedule import learning_rate
from megarlhf.config.estimators import ESTIMATORS
from megarlhf.config.sections.algorithm import KL_ESTIMATORS, AlgorithmConfig, KLControlConfig
from megarlhf.config.sections.optim import OptimConfig
from megarlhf.config.sections.roles import ActorConfig


def estimate(estimator, rewards, scores, ragged, values=None, **settings):
    return ADVANTAGE_ESTIMATORS[estimator](
        AdvantageInputs(rewards, scores, ragged, values), AlgorithmConfig(**settings)
    )


def policy_loss(log_probs, old_log_probs, advantages, clip, cap, high=None):
    config = ActorConfig(clip_ratio=clip, clip_ratio_c=cap, clip_ratio_high=high)
    outputs = POLICY_LOSSES["ppo"](PolicyLossInputs(log_probs, old_log_probs, advantages), config)
    return outputs.losses, outputs.metrics["pg_clipfrac"]


def flat(lists):
    return torch.tensor([value for values in lists for value in values], dtype=torch.float64)


def assert_near(values, lists):
    torch.testing.assert_close(values, flat(lists), atol=1e-7, rtol=1e-7)


@pytest.fixture(scope="module")
def verl(shared_data):
    """Values that verl 0.9.1 computed, with their inputs as flat tensors."""
    data = json.loads((shared_data / "ppo_reference_values.json").read_text())
    inputs = data["inputs"]
    lengths = [
        [len(v) for v, g in zip(inputs["values"], inputs["group"], strict=True) if g == group] for group in (0, 1)
    ]
    tensors = {name: flat(lists) for name, lists in inputs.items() if name not in ("group", "scores")}
    tensors["scores"] = flat([inputs["scores"]])
    return data | tensors | {"ragged": Ragged(lengths), "rewards": flat(data["token_rewards"]["value"])}


@pytest.mark.parametrize("estimator", KL_ESTIMATORS)
def test_kl_estimators_match_verl(verl, estimator):
    assert_near(estimate_kl(verl["old_log_probs"], verl["ref_log_probs"], estimator), verl["kl_old_vs_ref"][estimator])


def test_token_rewards_match_verl(verl):
    penalties = verl["token_rewards"]["kl_coef"] * flat(verl["kl_old_vs_ref"]["kl"])
    rewards = token_rewards(flat([verl["inputs"]["scores"]]), penalties, verl["ragged"])
    assert_near(rewards, verl["token_rewards"]["value"])


def test_gae_matches_verl(verl):
    discounts = {name: verl["gae"][name] for name in ("gamma", "lam")}
    outputs = estimate("gae", verl["rewards"], verl["scores"], verl["ragged"], verl["values"], **discounts)
    assert_near(outputs.advantages, verl["gae"]["whitened_advantages"])
    assert_near(outputs.returns_for_metrics, verl["gae"]["returns"])


def test_every_estimator_that_the_settings_allow_has_a_function():
    assert ADVANTAGE_ESTIMATORS.keys() == ESTIMATORS.keys()


@pytest.mark.parametrize("estimator", ["grpo", "rloo", "reinforce_plus_plus"])
def test_estimators_without_a_critic_match_verl(verl, estimator):
    gamma = verl[estimator].get("gamma", 1)
    advantages = estimate(estimator, verl["rewards"], verl["scores"], verl["ragged"], gamma=gamma).advantages
    assert_near(advantages, verl[estimator]["advantages"])


@pytest.mark.parametrize("mode", ["token-mean", "seq-mean-token-sum", "seq-mean-token-mean"])
def test_policy_loss_matches_verl(verl, mode):
    expected, advantages = verl["policy_loss"], flat(verl["gae"]["whitened_advantages"])
    limits = expected["clip_ratio"], expected["clip_ratio_c"]
    losses, clipped = policy_loss(verl["new_log_probs"], verl["old_log_probs"], advantages, *limits)
    assert float(losses @ verl["ragged"].to_tokens(response_weights(verl["ragged"], mode))) == pytest.approx(
        expected["loss"][mode]
    )
    assert float(clipped.double().mean()) == pytest.approx(expected["metrics"]["actor/pg_clipfrac"])


def test_value_loss_matches_verl(verl):
    expected = verl["value_loss"]
    returns = flat(verl["gae"]["returns"])
    losses, clipped = clipped_value_loss(verl["new_values"], verl["values"], returns, expected["cliprange_value"])
    assert float(losses.mean()) == pytest.approx(expected["loss"])
    assert float(clipped.double().mean()) == pytest.approx(expected["vf_clipfrac"])


def test_the_adaptive_controller_matches_verl(verl):
    given = verl["adaptive_kl"]
    controller = KLController(KLControlConfig("adaptive", given["kl_coef"], given["target_kl"], given["horizon"]))
    for kl, expected in zip(given["observed_kl"], given["kl_coef_after_each"], strict=True):
        controller.update(kl, given["responses_per_step"])
        assert controller.coef == pytest.approx(expected)


def test_a_fixed_controller_stays():
    controller = KLController(KLControlConfig("fixed", 0.3))
    controller.update(9.0, 1000)
    assert controller.coef == 0.3


def test_the_token_mean_is_over_all_tokens():
    assert (
        float(flat([[4], [0, 0, 0]]) @ Ragged([[1, 3]]).to_tokens(response_weights(Ragged([[1, 3]]), "token-mean")))
        == 1.0
    )


def test_the_score_lands_on_the_last_token():
    ragged, zeros = Ragged([[3]]), torch.zeros(3)
    rewards = token_rewards(torch.ones(1), zeros, ragged)
    assert rewards.tolist() == [0, 0, 1]
    assert estimate("gae", rewards, torch.ones(1), ragged, zeros, lam=1).returns_for_metrics.tolist() == [1, 1, 1]


def test_a_large_ratio_under_a_negative_advantage_is_capped():
    losses, _ = policy_loss(torch.tensor([math.log(9)] * 2), torch.zeros(2), torch.tensor([-1.0, 1.0]), 0.2, 3.0)
    assert losses.tolist() == pytest.approx([3.0, -1.2])


def test_nothing_to_compare_gives_zero_advantages():
    assert whiten(
        torch.tensor([5.0]), AdvantageInputs(torch.zeros(1), torch.tensor([5.0]), Ragged([[1]]))
    ).tolist() == [0]
    assert estimate("grpo", torch.ones(2), torch.ones(2), Ragged([[1, 1]])).advantages.tolist() == [0, 0]


def advantages_of(estimator, scores, penalties, ragged):
    """As a step computes them, undiscounted and with a critic that has learned nothing."""
    scores = merge_equal_scores(flat([scores]), ragged)
    rewards = token_rewards(scores, flat([penalties]), ragged)
    return estimate(estimator, rewards, scores, ragged, torch.zeros_like(rewards), lam=1).advantages.tolist()


@pytest.mark.parametrize("estimator", ["gae", "grpo", "rloo", "reinforce_plus_plus"])
@pytest.mark.parametrize(
    "scores", [[0, 0, 0], [0.1, 0.1, 0.1], [0.3, 0.1 + 0.2, 0.30000001], [20, 20.000002, 20], [-1e6] * 3]
)
def test_under_equal_scores_the_penalty_keeps_its_own_scale(estimator, scores):
    assert advantages_of(estimator, scores, [0] * 7, Ragged([[1, 2, 4]])) == [0] * 7
    for size in (1e-7, 1e-2):
        expected = [1.5 * size, 0, -1.5 * size] if estimator == "rloo" else [size, 0, -size]
        found = advantages_of(estimator, scores, [0, size, 2 * size], Ragged([[1, 1, 1]]))
        assert found == pytest.approx(expected, rel=1e-6, abs=1e-9)


def test_grpo_standardises_only_the_groups_whose_scores_differ():
    scores, ragged = [1, 1, 0, 1e-3, 7], Ragged([[1, 1], [1, 1], [1]])
    standardised = 5e-4 / (1e-3 / 2**0.5 + 1e-6)
    found = advantages_of("grpo", scores, [0, 2e-3, 0, 0, 0], ragged)
    assert found == pytest.approx([1e-3, -1e-3, -standardised, standardised, 0])
    assert share_of_equal_groups(flat([scores]), ragged) == 0.5
    assert share_of_equal_groups(flat([[1, 1]]), Ragged([[3], [2]])) is None


@pytest.mark.parametrize(
    ("style", "expected"),
    [("constant", [5, 5, 5, 5]), ("linear", [5, 4, 3, 2]), ("cosine", [5, 3 + 2**0.5, 3, 3 - 2**0.5])],
)
def test_learning_rate_schedules(style, expected):
    config = OptimConfig(lr=5, lr_warmup_steps=2, lr_decay_style=style, min_lr=1)
    assert [learning_rate(config, step, 6) for step in range(1, 7)] == pytest.approx([2.5, 5, *expected])


def test_the_clip_may_have_another_upper_side():
    ratios, advantages = torch.tensor([1.25, 1.5, 0.75]), torch.tensor([1.0, 1.0, -1.0])
    losses, clipped = policy_loss(ratios.log(), torch.zeros(3), advantages, 0.2, 3.0, 0.3)
    assert losses.tolist() == pytest.approx([-1.25, -1.3, 0.8]) and clipped.tolist() == [False, True, True]


def test_grpo_may_leave_out_the_division():
    scores = torch.tensor([1.0, 5.0])
    outputs = estimate("grpo", scores, scores, Ragged([[1, 1]]), norm_adv_by_std_in_grpo=False)
    assert outputs.advantages.tolist() == [-2, 2]


def test_warm_up_as_a_share_of_the_run():
    rates = [learning_rate(OptimConfig(lr=1.0, lr_warmup_steps_ratio=0.25), step, 10) for step in (1, 2, 3)]
    assert rates == [0.5, 1, 1]
