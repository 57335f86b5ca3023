"""Offline PPO on logs with one response to a prompt: thumbs, scores and whole episodes, and its two warnings."""

import numpy as np
import pytest
import torch

from megarlhf import Group, UserError
from megarlhf.run.generation import generate
from tests.support import cases, oracle
from tests.support.data import read_examples
from tests.support.models import WORDS, write_rows
from tests.support.settings import config_for
from tests.support.templates import byte_tokenizer, needs_trl, real_template

CHAT = [{"role": role, "content": f"w1{number}"} for number, role in enumerate(["user", "assistant"] * 2)]


def offline_ppo(zoo, folder, data, *more):
    settings = f"task=offline_ppo model.path={zoo}/llama data.train_files={data} data.cache_dir={folder}/cache"
    output = f"trainer.output_dir={folder}/run trainer.save_rollouts=true data.max_response_length=10"
    return cases.run([*settings.split(), *output.split(), *more])


def test_thumbs_in_any_spelling_are_scores(tmp_path, tokenizer):
    thumbs = [
        {"label": True},
        {"label": "false"},
        {"kto_tag": 1},
        {"label": 0},
        {"label": -1},
        {"label": 0, "score": 3},
    ]
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "w10", "completion": "w11"} | thumb for thumb in thumbs])
    examples = read_examples(rows, tokenizer, "offline_ppo", reward="scores")
    assert [example.scores for example in examples] == [[1], [0], [1], [0], [-1], [3]]
    with pytest.raises(UserError, match=r"row 1: column 'label' is 4\. .* data\.scores_key=label"):
        rows = write_rows(tmp_path / "stars.jsonl", [{"prompt": "w10", "completion": "w11", "label": 4}])
        read_examples(rows, tokenizer, "offline_ppo", reward="scores")


def test_a_few_thumbs_up_among_many_down_raise_their_responses_and_lower_the_others(zoo, tmp_path, caplog):
    rows = [{"prompt": WORDS[10 + n], "completion": "w41" if n % 8 else "w40", "label": not n % 8} for n in range(24)]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    settings = "data.train_batch_size=24 trainer.total_steps=4 actor.optim.lr=3e-3 critic.optim.lr=1e-3"
    metrics, (lines, *_) = offline_ppo(zoo, tmp_path, data, *settings.split())
    assert metrics[0]["critic/score/mean"] == 3 / 24 and "Set algorithm.kl_ctrl.kl_coef=0.3" in caplog.text

    groups = [Group(line["prompt_ids"], [line["response_ids"][:1]]) for line in lines]
    before, after = (
        oracle.log_probs_and_entropy(oracle.load(m), groups)[0] for m in (zoo / "llama", tmp_path / "run/model")
    )
    is_up = torch.tensor([line["score"] == 1 for line in lines])
    assert (after > before)[is_up].all() and (after < before)[~is_up].all()


def test_a_logged_conversation_with_a_score_is_an_episode(tmp_path, tokenizer):
    rows = write_rows(tmp_path / "rows.jsonl", [{"messages": [*CHAT, {"role": "user", "content": "w9"}], "score": 2}])
    (example,) = read_examples(rows, tokenizer, "offline_ppo", reward="scores", train_on="all")
    (response,) = example.group.responses
    assert tokenizer.decode(
        response.only_trained(np.array(response)).tolist()
    ) == "w11 </s> w13 </s>" and example.scores == [2]
    assert [*example.group.prompt, *response] == tokenizer.apply_chat_template(CHAT, return_dict=False)


@needs_trl
def test_an_episode_that_the_template_rewrites_is_refused(tmp_path):
    chat = [message | {"reasoning_content": "Hm."} if message["role"] == "assistant" else message for message in CHAT]
    rows = write_rows(tmp_path / "rows.jsonl", [{"messages": chat, "score": 1}])
    with pytest.raises(UserError, match="needs an episode as one sequence"):
        read_examples(rows, byte_tokenizer(real_template("qwen3")), "offline_ppo", reward="scores", train_on="all")


@pytest.mark.parametrize(("writer", "warns"), [("llama", False), ("qwen3", True)])
def test_a_log_that_another_model_wrote_gets_a_warning(zoo, tmp_path, writer, warns):
    words = f"model.path={zoo}/{writer} data.train_files={zoo}/train.jsonl data.max_response_length=10 rollout.n=16"
    reward = f"reward.function={zoo}/reward.py:score", "reward.workers=0"
    generate(config_for("generate", [*words.split(), *reward]), tmp_path / "log.jsonl")
    (metrics,), _ = offline_ppo(zoo, tmp_path, tmp_path / "log.jsonl", "algorithm.adv_estimator=rloo")
    assert ("warning/unlikely_log" in metrics) == warns
