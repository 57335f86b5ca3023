"""Whole runs on one process, against PPO written out plainly on Transformers' models."""

import gzip
import json
import time
from copy import deepcopy

import pytest
import torch
from omegaconf import OmegaConf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megarlhf import Group, UserError
from megarlhf.data.examples import Example
from megarlhf.engine.base_role import Role
from megarlhf.run.inputs import read_inputs
from megarlhf.run.task_runner import TaskRunner
from megarlhf.tasks.batch import Batch
from megarlhf.tasks.parts.reference import Reference
from tests.support import cases, oracle
from tests.support.models import edit_model
from tests.support.plain import adamw, descend
from tests.support.settings import config_of

TAGS = """actor/pg_loss actor/pg_clipfrac actor/ppo_kl actor/entropy actor/kl_loss actor/grad_norm actor/lr
actor/reward_kl_penalty actor/reward_kl_penalty_coeff critic/vf_loss critic/vf_explained_var critic/grad_norm
critic/score/mean response_length/mean training/rollout_probs_diff_mean timing_s/gen timing_s/step perf/throughput
perf/time_per_step perf/mfu/actor val/score reshard/bytes reshard/full_gather_bytes reward/words"""


@pytest.fixture
def run(zoo, tmp_path):
    return lambda overrides="": cases.run([*cases.ppo_settings(zoo, tmp_path), *overrides.split()])


@pytest.mark.parametrize(("against", "passes"), [("ref", 1), ("ref", 2), ("old", 2)])
def test_a_run_equals_plain_ppo_on_its_own_rollouts(run, zoo, against, passes):
    metrics, rollouts = run(
        f"data.train_batch_size=3 actor.ppo_epochs={passes} actor.entropy_coeff=0.01 critic.optim.lr=1e-3 "
        f"actor.kl_loss_coef=0.2 actor.kl_loss_against={against} algorithm.kl_ctrl.kl_coef=0.3 "
        "algorithm.kl_ctrl.horizon=18 algorithm.gamma=0.9"
    )
    actor = oracle.load(zoo / "llama")
    reference, critic, coef = deepcopy(actor), deepcopy(actor), 0.3
    critic.score = torch.nn.Linear(36, 1, bias=False)
    torch.nn.init.zeros_(critic.score.weight)
    actor_optimizer, critic_optimizer = adamw(actor.parameters()), adamw(critic.parameters())

    for logged, lines in zip(metrics[1:], rollouts, strict=True):
        groups = [Group(line["prompt_ids"], [line["response_ids"]]) for line in lines]
        with torch.no_grad():
            old, ref = (oracle.log_probs_and_entropy(model, groups, 0.9)[0] for model in (actor, reference))
            old_values = oracle.values(critic, groups)
        advantages, end = torch.zeros_like(old), 0
        for line in lines:
            start, end = end, end + len(line["response_ids"])
            for at in reversed(range(start, end)):
                future = line["score"] if at == end - 1 else 0.9 * (old_values[at + 1] + 0.95 * advantages[at + 1])
                advantages[at] = future - coef * (old[at] - ref[at]) - old_values[at]
        returns, advantages = advantages + old_values, (advantages - advantages.mean()) / advantages.std()

        epochs = []
        for _ in range(passes):
            values, (new, entropy) = oracle.values(critic, groups), oracle.log_probs_and_entropy(actor, groups, 0.9)
            held, ratio = old_values + (values - old_values).clamp(-0.5, 0.5), (new - old).exp()
            gap = (ref if against == "ref" else old) - new
            terms = {
                "critic/vf_loss": 0.5 * torch.maximum((values - returns) ** 2, (held - returns) ** 2).mean(),
                "actor/pg_loss": -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean(),
                "actor/kl_loss": (gap.exp() - gap - 1).mean(),
                "actor/entropy": entropy.mean(),
                "actor/ppo_kl": (old - new).mean(),
            }
            loss = terms["actor/pg_loss"] - 0.01 * terms["actor/entropy"] + 0.2 * terms["actor/kl_loss"]
            terms["actor/grad_norm"] = descend(actor_optimizer, loss)
            terms["critic/grad_norm"] = descend(critic_optimizer, terms["critic/vf_loss"])
            epochs.append(terms)
        kl = float((old - ref).mean())
        expected = {tag: sum(terms[tag].item() for terms in epochs) / passes for tag in epochs[0]}
        expected |= {"actor/reward_kl_penalty": kl, "actor/reward_kl_penalty_coeff": coef}
        assert {tag: logged[tag] for tag in expected} == pytest.approx(expected, rel=2e-4, abs=2e-6)
        coef *= 1 + min(max(kl / 0.1 - 1, -0.2), 0.2) * 9 / 18
    assert metrics[1]["actor/grad_norm"] > 1  # above the clip, so the logged norm is the one before it


@pytest.mark.parametrize(
    ("overrides", "passes"),
    [
        ("", {"reference"}),
        ("actor.ppo_epochs=2", {"reference", "critic"}),
        ("model.dtype=bfloat16", {"reference"}),
        ("model.dtype=bfloat16 actor.ppo_epochs=2", {"reference", "critic", "actor"}),
    ],
)
def test_no_pass_runs_whose_result_is_known(run, monkeypatch, overrides, passes):
    forward, seen = Role.forward_own, set()

    def noted(role, *arguments):
        seen.add("critic" if role.purpose == "value" else "actor" if role.optimizer else "reference")
        return forward(role, *arguments)

    monkeypatch.setattr(Role, "forward_own", noted)
    last = run(f"trainer.total_steps=2 data.val_files=null {overrides}")[0][-1]
    assert seen == passes
    assert (1e-7 < last["training/rollout_kl"] < 0.01) == ("bfloat16" in overrides)


def test_importance_weights_correct_the_samplers_gap(zoo, tmp_path):
    config = config_of([*cases.ppo_settings(zoo, tmp_path), "algorithm.rollout_is_threshold=2"])
    ppo_loss = TaskRunner(config, read_inputs(config)).task.ppo_loss
    trainer, sampler = torch.tensor([0.2, 0.5, 0.1]), torch.tensor([0.4, 0.1, 0.1])
    batch = Batch([Example(None, Group([1], [[2, 3], [4]]))], advantages=torch.tensor([1.0, -1.0, 3.0]))
    batch.rollout_log_probs = batch.old_log_probs = sampler.log()
    batch.old_policy_versions = torch.zeros(3)
    outputs = torch.stack([trainer.log(), trainer], 1).requires_grad_()
    total, metrics = ppo_loss.for_mini_batch(batch)(outputs, torch.arange(3))
    assert torch.autograd.grad(total, outputs)[0][:, 0].tolist() == pytest.approx([-0.5 / 3, 2 / 3, -1])
    assert [metrics["weight/mean"], metrics["weight/truncated"]] == pytest.approx([3.5 / 3, 1 / 3])


@pytest.mark.slow
def test_a_chosen_step_is_traced_by_phase(run, tmp_path):
    for wrong, message in [("steps=[4]", "the run has 3"), ("ranks=[1]", "from 0 to 0"), ("tool=nsys", "needs a GPU")]:
        with pytest.raises(UserError, match=message):
            run(f"profile.steps=[2] profile.{wrong}")
    metrics, _ = run("profile.steps=[2] algorithm.rollout_is_threshold=2")
    (file,) = (tmp_path / "profile").iterdir()
    names = {event["name"] for event in json.loads(gzip.decompress(file.read_bytes()))["traceEvents"]}
    assert file.name == "step_2_rank_0.json.gz" and {"gen", "ref", "update_critic", "update_actor", "aten::mm"} <= names
    assert metrics[2]["actor/weight/mean"] == pytest.approx(1, abs=1e-5)
    assert 0.1 < metrics[2]["perf/max_memory_allocated_gb"] < 100


def test_the_reward_function_works_while_the_reference_does(run, tmp_path, monkeypatch):
    (tmp_path / "reward.py").write_text(f"def score(**_):\n    return open('{tmp_path}/begun', 'w').write('')\n")
    start_log_probs = Reference.start_log_probs

    def wait_for_the_function(*arguments):
        deadline = time.monotonic() + 20
        while not (tmp_path / "begun").exists():
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return start_log_probs(*arguments)

    monkeypatch.setattr(Reference, "start_log_probs", wait_for_the_function)
    assert len(run(f"reward.function={tmp_path}/reward.py:score data.val_files=null trainer.total_steps=1")[0]) == 1


def test_the_output_folder(run, tmp_path, tokenizer):
    metrics, rollouts = run("actor.kl_loss_coef=0.1 trainer.test_freq=2 rollout.top_k=2")
    assert [(line["step"], "val/score" in line) for line in metrics] == [(0, True), (1, False), (2, True), (3, True)]
    assert set(TAGS.split()) <= metrics[-1].keys()
    assert metrics[1]["actor/reward_kl_penalty"] == metrics[1]["actor/kl_loss"] == metrics[2]["actor/ppo_kl"] == 0
    assert metrics[1]["training/rollout_probs_diff_max"] < 1e-5  # top-k is no part of the sampler's log-probs
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("actor/entropy")] == pytest.approx(
        [m["actor/entropy"] for m in metrics[1:]]
    )
    assert [line["group"] for line in rollouts[0]] == sorted(list(range(10)) * 3)
    assert sum(line["score"] for line in rollouts[0]) / 30 == pytest.approx(metrics[1]["critic/score/mean"])
    assert all(line["prompt_ids"][3:-3] == tokenizer.encode(line["prompt"])[1:] for line in rollouts[0])
    assert OmegaConf.load(tmp_path / "config.yaml").critic.ppo_max_token_len_per_gpu == 96
    with pytest.raises(UserError, match="already holds a run"):
        run()


def test_during_critic_warmup_only_the_critic_learns(run):
    metrics, _ = run("trainer.critic_warmup=2 trainer.test_freq=1 actor.optim.lr_warmup_steps=4")
    assert [("critic/vf_loss" in line, "actor/pg_loss" in line) for line in metrics[1:]] == [(1, 0), (1, 0), (1, 1)]
    assert metrics[0]["val/score"] == metrics[2]["val/score"]
    assert (metrics[3]["actor/lr"], metrics[3]["actor/reward_kl_penalty_coeff"]) == (1e-3 / 4, 0.005)


def test_without_kl_there_is_no_reference(run):
    metrics, _ = run("algorithm.kl_ctrl.kl_coef=0 trainer.total_steps=1")
    assert not {"timing_s/ref", "actor/reward_kl_penalty"} & metrics[1].keys()
    assert metrics[1]["critic/rewards/mean"] == pytest.approx(metrics[1]["critic/score/mean"])


def test_a_reward_model_scores_and_initialises_the_critic(run, zoo):
    metrics, _ = run(f"reward.function=null reward.model.path={zoo / 'reward'} critic.model.path={zoo / 'reward'}")
    assert metrics[1]["critic/score/max"] > metrics[1]["critic/score/min"]
    assert abs(metrics[1]["critic/vf_explained_var"]) > 0.01  # a head of zeros would explain nothing


def test_a_critic_with_another_vocabulary_is_refused(run, zoo, tmp_path):
    with pytest.raises(UserError, match="its vocabulary is not the actor's"):
        run(f"critic.model.path={edit_model(zoo / 'llama', tmp_path / 'critic', vocab_size=20)}")


@pytest.mark.slow
@pytest.mark.parametrize("estimator", ["grpo", "rloo", "reinforce_plus_plus"])
def test_the_toy_task_is_learned_without_a_critic(tmp_path, estimator):
    overrides = [f"algorithm.adv_estimator={estimator}", "trainer.total_steps=20", f"trainer.output_dir={tmp_path}"]
    metrics, _ = cases.run(["+experiment=tiny", *overrides])
    assert "critic/vf_loss" not in metrics[-1]
    assert metrics[0]["val/score"] < 0.2 and metrics[-1]["val/score"] > 0.8
