"""Whole runs on episodes, with tools that sleep for random times: against Transformers, and across layouts."""

import os
from collections import Counter
from itertools import groupby
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from megarlhf import Group, train
from megarlhf.monitoring.report import write_report
from megarlhf.rollout.cache_budget import CacheCapacity
from megarlhf.rollout.engine import HybridEngine
from megarlhf.rollout.scheduler import Scheduler
from megarlhf.run.rollout_records import rollout_records
from megarlhf.user_code.supervisor import _children
from tests.support import cases, checks, episodes, oracle, vision
from tests.support.launch import on_demand
from tests.support.loss_masks import second_step
from tests.support.models import save_model, write_rows
from tests.support.processes import python

GAMMA, LAM, TEMPERATURE = 0.9, 0.8, 0.9
LAYOUTS = {  # the number of ranks, and the settings
    "one": (1, []),
    "tp2_pp2": (4, ["actor.parallel.tp=2", "actor.parallel.pp=2"]),
    "dp3": (3, []),
}


def run_and_count(overrides, log):
    """Return a run, and how often its tools were called and its environments opened and closed, on all ranks."""
    with patch.dict(os.environ, EPISODE_LOG=str(log)):
        result = cases.run(overrides)
    return result, Counter(log.read_text().split())


def resume_in_a_small_cache(overrides):
    """Stop after the first step, and take the second in nine blocks, of which admission holds none back."""
    cases.one_step(overrides)
    with (
        patch.object(HybridEngine, "_affordable_cache", return_value=CacheCapacity(9, 0)),
        patch.object(Scheduler, "_blocks_reserved", Scheduler._blocks_needed),
    ):
        return cases.run(overrides)


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    return episodes.build_world(tmp_path_factory.mktemp("episodes"))


@pytest.fixture(scope="module")
def runs(world):
    plan = {}
    for name, (ranks, layout) in LAYOUTS.items():
        plan[name, "whole"] = (
            ranks,
            run_and_count,
            [*episodes.settings(world, world / name), *layout],
            world / f"{name}.log",
        )
        plan[name, "resumed"] = (
            ranks,
            resume_in_a_small_cache,
            [*episodes.settings(world, world / f"{name}_2"), *layout],
        )
    get = on_demand(plan)
    return lambda *key: get(*key)[0]


@pytest.fixture(scope="module")
def lines(runs):
    (_, rollouts), _ = runs("one", "whole")
    return [line for step in rollouts for line in step]


def spans_of(line):
    """The ids of each of the model's turns, and of what lies between them."""
    pairs = zip(line["response_mask"], line["response_ids"], strict=True)
    spans = [[token for _, token in span] for _, span in groupby(pairs, key=lambda pair: pair[0])]
    return spans[::2], spans[1::2]


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_resumes_and_preemptions_give_the_same_episodes_and_call_each_tool_once(runs, layout):
    expected, expected_counts = runs("one", "whole")
    whole, counts = runs(layout, "whole")
    resumed = runs(layout, "resumed")
    checks.assert_same_run(whole, expected)
    checks.assert_same_run(resumed, expected)
    assert resumed[0][-1]["perf/preemptions"] > 0
    assert counts == expected_counts and counts["open"] == counts["close"] > 0

    def total(tag):
        return sum(line.get(tag, 0) + line.get(f"val/{tag}", 0) for line in whole[0])

    not_run = total("tools/errors/malformed") + total("tools/errors/unknown_tool")
    assert counts["call"] == total("tools/calls") - not_run > 10
    assert min(total(f"tools/errors/{kind}") for kind in ("malformed", "unknown_tool", "exception")) > 0


def test_between_two_turns_lies_what_the_template_writes_there(world, lines):
    tokenizer = AutoTokenizer.from_pretrained(world / "model")
    for line in lines:
        turns, gaps = spans_of(line)
        replies = [
            list(run) for is_own, run in groupby(line["messages"][1:], lambda m: m["role"] == "assistant") if not is_own
        ]
        assert len(turns) == line["num_turns"] == len(replies) + 1 and line["response_mask"][-1] == 1
        for turn, gap, messages in zip(turns, gaps, replies, strict=False):
            assert turn[-1] in episodes.EOS_IDS
            assert gap == tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        prompt = tokenizer.apply_chat_template(
            line["messages"][:1], tools=line["tools"], add_generation_prompt=True, return_dict=False
        )
        assert line["prompt_ids"] == prompt and tokenizer.decode(prompt[:4]) == "<turn> system w30 w31"
    assert {line["ending"] for line in lines} == {"env_done", "max_turns", "length"}


def test_a_score_is_the_functions_plus_the_environments_rewards(lines):
    for line in lines:
        from_function = sum(message["role"] == "tool" for message in line["messages"]) / 4 - line["num_turns"] / 3
        assert line["score"] == pytest.approx(from_function + sum(line["turn_rewards"]))
    assert any(sum(map(bool, line["turn_rewards"])) > 1 for line in lines)


def test_the_report_shows_whole_episodes(world, runs):
    runs("one", "whole")
    samples = cases.read_lines(world / "one/samples.jsonl")
    assert any("[tool]" in sample["response"] and "\ncall " in sample["response"] for sample in samples)
    assert all("[ended: " in sample["response"] for sample in samples)
    assert "validation" in {sample["kind"] for sample in samples}
    page = write_report([str(world / "one")], None).read_text()
    assert "Turns in an episode" in page and "[ended: " in page and "<tool_call>" not in page


@pytest.mark.parametrize("estimator", ["gae", "grpo", "rloo", "reinforce_plus_plus"])
def test_the_gradient_is_transformers_on_the_ids_and_masks_with_each_reward_on_its_turn(world, tmp_path, estimator):
    settings = f"algorithm.adv_estimator={estimator} actor.grad_clip=0 algorithm.kl_ctrl.kl_coef=0"
    if estimator in ("gae", "reinforce_plus_plus"):
        settings += f" algorithm.gamma={GAMMA}"
    if estimator == "gae":
        settings += f" algorithm.lam={LAM} critic.grad_clip=0 critic.optim.lr=3e-3"
    result = second_step(
        [*episodes.settings(world, tmp_path, validates=False), *settings.split()], tmp_path, holes=False
    )
    assert result["metrics"]["training/rollout_probs_diff_max"] < 1e-5
    actor = oracle.load(tmp_path / "actor")
    critic = oracle.load(tmp_path / "critic", AutoModelForSequenceClassification) if estimator == "gae" else None

    log_probs, advantages = [], []
    for line in rollout_records(result["examples"], result["scores"]):
        group, mask = Group(line["prompt_ids"], [line["response_ids"]]), torch.tensor(line["response_mask"]).bool()
        log_probs.append(oracle.log_probs_and_entropy(actor, [group], TEMPERATURE)[0][mask])
        turns = zip(spans_of(line)[0], line["turn_rewards"], strict=True)
        rewards = [reward for turn, earned in turns for reward in [0.0] * (len(turn) - 1) + [earned]]
        rewards[-1] += line["score"] - sum(line["turn_rewards"])
        values = oracle.values(critic, [group])[mask].tolist() if critic else [0.0] * len(rewards)
        advantages.append(discounted_advantages(rewards, values, LAM if critic else 1.0))

    lengths, scores = torch.tensor(list(map(len, log_probs))), result["scores"].view(4, 3)
    centred = scores - scores.mean(1, keepdim=True)
    by_token = torch.cat(advantages)
    expected = {
        "grpo": (centred / (scores.std(1, keepdim=True) + 1e-6)).flatten().repeat_interleave(lengths),
        "rloo": (centred * 3 / 2).flatten().repeat_interleave(lengths),
    }.get(estimator, (by_token - by_token.mean()) / by_token.std())
    (-(expected * torch.cat(log_probs)).mean()).backward()
    gradients = oracle.as_stored({name: parameter.grad for name, parameter in actor.named_parameters()})
    assert max(float(gradient.abs().max()) for gradient in gradients.values()) > 1e-2
    checks.assert_slices_match([result["gradients"]["actor"]], gradients, atol=2e-5)


def discounted_advantages(rewards, values, lam):
    advantages, advantage, next_value = [], 0.0, 0.0
    for reward, value in zip(reversed(rewards), reversed(values), strict=True):
        advantage = reward + GAMMA * next_value - value + GAMMA * lam * advantage
        next_value = value
        advantages.insert(0, advantage)
    return torch.tensor(advantages)


def test_saved_episodes_are_sft_data_whose_validation_plays_episodes_and_a_reward_model_reads(world, runs, tmp_path):
    runs("one", "whole")
    reward_model = save_model(
        tmp_path / "reward",
        "llama",
        AutoModelForSequenceClassification,
        tokenizer=episodes.make_tokenizer(),
        num_labels=1,
        max_position_embeddings=512,
    )
    settings = (
        f"task=sft model.path={world}/model data.train_files={world}/one/rollouts/step_1.jsonl data.train_on=all "
        "data.prompt_key=messages data.ignore_columns=[response_ids,response_mask] "
        "data.skip_bad_rows=true data.train_batch_size=4 trainer.total_steps=1 "  # a random model writes empty turns
        f"data.val_files={tmp_path}/val.jsonl rollout.tools={world}/user_code.py rollout.max_turns=3 "
        f"reward.model.path={reward_model} rollout.val_kwargs.temperature=1 rollout.val_kwargs.n=6 "
        "data.max_prompt_length=60 data.max_response_length=120 trainer.val_before_train=false "
        f"trainer.save_val_rollouts=true trainer.output_dir={tmp_path}/run"
    )
    write_rows(tmp_path / "val.jsonl", [{"messages": "w20 w21", "extra_info": {"hint": "w33"}}])
    children = set(_children())
    metrics, _ = cases.read_run(Path(train(settings.split())))
    assert set(_children()) <= children
    assert metrics[-1]["val/tools/calls"] > 0 and metrics[-1]["val/episodes/ended/answered"] > 0

    classifier, tokenizer = oracle.load(reward_model, AutoModelForSequenceClassification), episodes.make_tokenizer()
    for line in cases.read_lines(tmp_path / "run/val_rollouts/step_1.jsonl"):
        ids = tokenizer.apply_chat_template(line["messages"], tools=line["tools"], return_dict=False)
        assert line["score"] == pytest.approx(classifier(torch.tensor([ids])).logits.item(), abs=1e-5)


def test_a_prompt_with_images_starts_an_episode(world, tmp_path):
    model = vision.save_vlm(tmp_path / "model", "qwen")
    vision.picture(0).save(tmp_path / "picture.png")
    rows = [{"prompt": "w10 <image> w12", "images": ["picture.png"], "ground_truth": "w9", "extra_info": {}}]
    settings = (
        f"model.path={model} data.train_files={write_rows(tmp_path / 'rows.jsonl', rows)} data.train_batch_size=1 "
        f"rollout.env={world}/user_code.py:Game rollout.max_turns=3 rollout.stop=[w1,w2] rollout.n=3 "
        "algorithm.adv_estimator=grpo data.max_prompt_length=40 data.max_response_length=60 trainer.total_steps=1 "
        f"trainer.save_rollouts=true trainer.output_dir={tmp_path}/run"
    )
    metrics, (lines,) = cases.run(settings.split())
    assert metrics[-1]["training/rollout_probs_diff_max"] < 1e-5 and max(line["num_turns"] for line in lines) == 3
    turns_and_gaps = [pair for line in lines for pair in zip(*spans_of(line), strict=False)]
    assert all(
        (turn[-1] == 2) != (gap[0] == 2) for turn, gap in turns_and_gaps
    )  # after a stop string, the EOS is added


@pytest.mark.slow
def test_a_tool_that_hangs_with_no_timeout_of_its_own_ends_the_job(world, tmp_path):
    (tmp_path / "hangs.py").write_text('import time\n\ndef hint():\n    "w31"\n    time.sleep(600)\n')
    settings = f"rollout.tools={tmp_path}/hangs.py rollout.tool_timeout=null trainer.timeout=4".split()
    status, output = python(
        "-m", "megarlhf", "train", *episodes.settings(world, tmp_path / "run"), *settings, timeout=120
    )
    assert status != 0 and "trainer.timeout" in output and "gen" in output, output
