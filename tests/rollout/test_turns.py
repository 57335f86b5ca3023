"""The engine's part in episodes: pausing, prefilling replies behind the kept KV cache, and preempting between turns."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from megarlhf import Layout, build_actor
from megarlhf.data.group import responses_of
from megarlhf.rollout.engine import HybridEngine
from megarlhf.rollout.scheduler import Request, Scheduler, Sequence, blocks_for
from megarlhf.rollout.turns import Reply
from tests.support import cases, oracle, turns
from tests.support.launch import on_ranks


def assert_sampled_as_transformers_would(path, rollout):
    plain = [replace(group, responses=[list(ids) for ids in group.responses]) for group in rollout.groups]
    expected, _ = oracle.log_probs_and_entropy(oracle.load(path), plain, vocab=oracle.vocab_of(path))
    masks = [~np.isnan(response.log_probs) for response in responses_of(rollout.groups)]
    torch.testing.assert_close(rollout.log_probs, expected[np.concatenate(masks)], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["llama", "qwen3", "qwen3_moe", "deepseek"])
def test_every_turn_is_sampled_as_transformers_would_after_the_whole_episode_so_far(zoo, name):
    rollout, trainers, seen = turns.play(zoo / name)
    assert_sampled_as_transformers_would(zoo / name, rollout)
    torch.testing.assert_close(rollout.log_probs, trainers, atol=1e-4, rtol=0)
    assert max(map(len, seen.values())) == 4
    for response, key in zip(responses_of(rollout.groups), sorted(seen), strict=True):
        assert response.only_trained(np.array(response)).tolist() == [token for turn in seen[key] for token in turn]


def test_only_the_prompts_and_the_replies_are_prefilled_and_each_once(zoo):
    rollout, _, _ = turns.play(zoo / "llama")
    reply_tokens = sum(len(response) - response.num_trained for response in responses_of(rollout.groups))
    assert rollout.prefill_tokens == sum(len(prompt) - 1 for prompt in turns.PROMPTS) + reply_tokens
    assert reply_tokens > 200 and not rollout.preemptions


@pytest.mark.parametrize("name", ["llama", "deepseek"])
def test_preemption_and_bursts_change_no_episode(zoo, name):
    expected, _, _ = turns.play(zoo / name)
    for rollout, _, _ in turns.play(zoo / name, num_blocks=9), cases.as_on_a_gpu(turns.play, zoo / name, None, 9):
        assert rollout.groups == expected.groups and rollout.preemptions > 0
        torch.testing.assert_close(rollout.log_probs, expected.log_probs, atol=1e-5, rtol=0)


def test_the_experts_of_replies_are_recorded_too_even_if_a_paused_episode_is_preempted(zoo):
    expected, _, _ = turns.play(zoo / "qwen3_moe", record_routes=True)
    rollout, trainers, _ = turns.play(zoo / "qwen3_moe", num_blocks=9, record_routes=True)
    torch.testing.assert_close(rollout.log_probs, trainers, atol=1e-4, rtol=0)
    for group, expected_group in zip(rollout.groups, expected.groups, strict=True):
        assert [len(routes) for routes in group.response_routes] == [len(ids) - 1 for ids in group.responses]
        assert all(map(np.array_equal, group.response_routes, expected_group.response_routes))


def test_other_episodes_play_to_their_end_while_one_waits_even_in_a_batch_of_one(zoo):
    class HoldsTheFirst(turns.Echo):
        held, ended = None, 0

        def submit(self, turn):
            if self.held:
                super().submit(turn)
            else:
                self.held = Reply(turn.sequence_id, [])

        def collect(self, timeout):
            replies = super().collect(timeout)
            self.ended += sum(not reply.tokens for reply in replies)
            return [*replies, self.held] if self.ended == 2 else replies

    responder = HoldsTheFirst(max_delay=0)
    HybridEngine(build_actor(zoo / "llama"), 1, 0.1, 1, 30).generate([[9, 10]], turns.SAMPLING, responder=responder)
    assert responder.ended == 2


@pytest.mark.slow
def test_ranks_that_share_experts_wait_for_each_others_replies_and_one_tp_rank_gets_each_turn(zoo):
    expected, _, expected_turns = turns.play(zoo / "deepseek")
    by_rank = on_ranks(4, {"ep": (turns.play, zoo / "deepseek", Layout(tp=2, ep=2))})["ep"]
    for rollout, trainers, _ in by_rank:
        assert rollout.groups == expected.groups
        torch.testing.assert_close(rollout.log_probs, trainers, atol=1e-4, rtol=0)
    assert sorted(item for _, _, seen in by_rank for item in seen.items()) == sorted(expected_turns.items())


@pytest.mark.parametrize("seed", range(30))
def test_the_scheduler_finishes_all_episodes_and_never_gives_out_a_block_twice(seed):
    draw, max_tokens, max_num_seqs = random.Random(seed), 70, 4
    requests = [Request(index, [0] * draw.randint(1, 60)) for index in range(8)]
    sequences = [Sequence(request, sample_index) for request in requests for sample_index in range(3)]
    num_blocks, burst = draw.randint(9, 30), draw.choice([1, 16])
    scheduler = Scheduler(sequences, num_blocks, max_tokens, max_num_seqs, burst)
    while scheduler.num_unfinished:
        scheduler.extend_running()
        while scheduler.admit(50).prefills:
            pass
        batch = scheduler.decoding
        assert len(batch) <= max_num_seqs and (batch or scheduler.paused)
        in_use = [block for owner in (*requests, *sequences) for block in owner.blocks]
        assert len(set(in_use)) == len(in_use) and set(in_use) <= set(range(num_blocks))
        assert all(len(seq.request.blocks) == blocks_for(seq.request.num_prefilled) for seq in sequences if seq.blocks)
        for sequence in batch:
            sequence.tokens += [0] * min(burst, max_tokens - len(sequence.tokens))
            assert len(sequence.blocks) == blocks_for(len(sequence.tokens))
        scheduler.pause([seq for seq in batch if len(seq.tokens) == max_tokens or draw.random() < 0.05 * burst])
        for sequence in [seq for seq in scheduler.paused.values() if draw.random() < 0.2]:
            reply = [0] * draw.randint(1, 30)
            if len(sequence.tokens) + len(reply) >= max_tokens:
                scheduler.free([sequence])
            else:
                sequence.tokens += reply
                scheduler.resume(sequence)
    assert all(len(sequence.tokens) >= 40 for sequence in sequences)
    assert not any(owner.blocks for owner in (*requests, *sequences))
