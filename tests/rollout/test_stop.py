"""`rollout.stop`, against responses that were sampled without it and cut by a plain formula."""

import json
import random
from dataclasses import replace

import pytest
from transformers import AutoTokenizer

from megarlhf import Layout, UserError, build_actor
from megarlhf.config.load import ConfigLoader, load_config
from megarlhf.config.overrides import Overrides
from megarlhf.config.saved import config_to_yaml
from megarlhf.data.group import responses_of
from megarlhf.models.pretrained import open_with_tokenizer
from megarlhf.parallel.world import world
from megarlhf.rollout.decoder import BURST
from megarlhf.rollout.engine import HybridEngine
from megarlhf.rollout.stop_checker import StopStrings
from tests.support import cases, stops
from tests.support.cases import block_bytes
from tests.support.launch import on_ranks
from tests.support.models import make_tokenizer
from tests.support.stops import PROMPTS, STOPPED, UNSTOPPED
from tests.support.tokenizer_files import byte_fallback_tokenizer, byte_level_tokenizer

REQUIRED = ["model.path=model", "data.train_files=rows.jsonl"]


@pytest.fixture(scope="module")
def actor(zoo):
    return build_actor(zoo / "llama")


def generate(actor, sampling, prompts=PROMPTS, memory=0.1):
    return HybridEngine(actor, 1, memory, 1024, 1000).generate(prompts, sampling)


@pytest.fixture(scope="module")
def unstopped(actor):
    return generate(actor, UNSTOPPED)


@pytest.mark.parametrize("make", [byte_level_tokenizer, byte_fallback_tokenizer])
def test_a_stop_string_is_found_at_the_first_token_whose_text_has_it(make):
    tokenizer = make()
    draw = random.Random(0)
    pieces = ["a", " a", "b", " ", "</a>", "<b>", "\n", "日", "本", "🙂", "é", "<turn>"]
    found = 0
    for _ in range(300):
        words = draw.choices(pieces, k=20)
        start = draw.randrange(18)
        strings = ["".join(words[start : start + draw.randint(1, 3)])[: draw.randint(1, 9)], draw.choice(pieces) * 2]
        tokens = tokenizer.encode("".join(words), add_special_tokens=False)
        for _ in range(draw.randint(0, 2)):  # a model may write a stray byte, or a special token within a character
            stray = draw.choice([draw.randrange(len(tokenizer)), tokenizer.convert_tokens_to_ids("<turn>")])
            tokens.insert(draw.randrange(len(tokens)), stray)
        expected, never_stops = stops.cut(tokenizer, tokens, strings, ())
        finder = StopStrings(tokenizer, strings)
        ends = [finder.completed_by_last(tokens[:length]) for length in range(1, len(expected) + 1)]
        assert ends == [False] * (len(expected) - 1) + [not never_stops], (strings, tokens)
        found += not never_stops
    assert found > 200


def test_the_tokens_decoded_for_each_new_one_do_not_grow_with_the_response(monkeypatch):
    tokenizer = make_tokenizer()
    decode = tokenizer.decode
    decoded = []
    monkeypatch.setattr(tokenizer, "decode", lambda ids, **options: decoded.extend(ids) or decode(ids, **options))
    finder = StopStrings(tokenizer, ["w30 w21"])
    tokens = [20, 22, 23, 21] * 250
    assert not any(finder.completed_by_last(tokens[:length]) for length in range(1, 1001))
    assert len(decoded) <= 4 * 2 + 250 * len("w30 w21 ")


@pytest.mark.parametrize("burst", [1, 16])
def test_responses_are_cut_alike_at_any_burst_size(zoo, actor, unstopped, monkeypatch, burst):
    monkeypatch.setitem(BURST, "cpu", burst)
    stops.assert_cut_as_the_formula_says(zoo / "llama", generate(actor, STOPPED), unstopped)


def test_responses_are_cut_alike_after_preemption(actor, monkeypatch):
    monkeypatch.setattr(actor.pretrained, "eos_ids", frozenset())  # so that most responses outgrow their first block
    monkeypatch.setitem(BURST, "cpu", 16)
    sampling = replace(UNSTOPPED, n=4, max_tokens=60, stop=("0 w11", "1 w2"))
    whole = responses_of(generate(actor, replace(sampling, stop=())).groups)
    stopped = generate(actor, sampling, memory=9.5 * block_bytes(actor.model) / world().free_memory())
    expected = [stops.cut(actor.tokenizer, response.tokens, sampling.stop, ()) for response in whole]
    assert list(zip(responses_of(stopped.groups), stopped.truncated, strict=True)) == expected
    assert stopped.preemptions > 0 and any(len(ids) > 16 and not truncated for ids, truncated in expected)


@pytest.mark.slow
def test_responses_are_cut_alike_on_several_ranks(zoo, unstopped):
    layouts = {"tp": (Layout(pp=2), 2), "dp": (Layout(tp=2), 1)}
    plan = {
        name: (cases.generate, zoo / "llama", layout, tp, PROMPTS, [STOPPED]) for name, (layout, tp) in layouts.items()
    }
    for by_rank in on_ranks(2, plan).values():
        for ((stopped, _),) in by_rank:
            stops.assert_cut_as_the_formula_says(zoo / "llama", stopped, unstopped)


def test_the_prompt_is_no_part_of_a_stop_string(actor):
    sampling = replace(UNSTOPPED, n=1, max_tokens=4)
    (expected,) = generate(actor, sampling, [[1, 20, 21]]).groups
    first_word = actor.tokenizer.decode(expected.responses[0][:1])
    with_stops = replace(sampling, stop=("w20 w21", f"w21 {first_word}"))
    assert generate(actor, with_stops, [[1, 20, 21]]).groups == [expected] and len(expected.responses[0]) > 1


def test_a_stop_at_the_last_allowed_token_is_no_truncation(actor):
    sampling = replace(UNSTOPPED, n=20, max_tokens=1, stop=("w1",))
    rollout = generate(actor, sampling)
    tokens = [response[0] for group in rollout.groups for response in group.responses]
    assert rollout.truncated == [token not in (2, 7, *range(10, 20)) for token in tokens]
    assert set(tokens) & set(range(10, 20))


@pytest.mark.slow
def test_training_and_validation_stop_and_rewards_read_the_stop_string(zoo, tmp_path):
    strings = ["0 w1", "44", "<turn>"]
    by_length = tmp_path / "reward.py"
    by_length.write_text("def score(data_source, solution_str, ground_truth, extra_info): return len(solution_str)")

    def run(name, *extra):
        folder = tmp_path / name
        settings = ["trainer.total_steps=1", "trainer.save_val_rollouts=true", "rollout.val_kwargs.temperature=1.0"]
        settings += [f"reward.function={by_length}:score", "reward.workers=0", "algorithm.adv_estimator=grpo"]
        settings += ["rollout.n=6"]
        metrics, (rollouts,) = cases.run([*cases.ppo_settings(zoo, folder), *settings, *extra])
        return metrics, rollouts, cases.read_lines(folder / "val_rollouts/step_0.jsonl")

    _, *whole = run("whole")
    metrics, *stopped = run("stopped", f"rollout.stop={json.dumps([*strings, 33])}")
    tokenizer = AutoTokenizer.from_pretrained(zoo / "llama")
    for line, whole_line in zip(stopped[0] + stopped[1], whole[0] + whole[1], strict=True):
        ids, truncated = stops.cut(tokenizer, whole_line["response_ids"], strings, (*stops.EOS_IDS, 33))
        text = stops.text_of(tokenizer, ids[:-1] if ids[-1] in stops.EOS_IDS else ids, strings)
        assert (line["response_ids"], line["truncated"], line["response"]) == (ids, truncated, text)
        assert line["score"] == len(text)
    assert {"<turn>", "w33"} <= {line["response"].rpartition(" ")[2] for line in stopped[0] + stopped[1]}
    assert metrics[1]["response_length/clip_ratio"] == sum(line["truncated"] for line in stopped[0]) / len(stopped[0])
    exported = json.loads((tmp_path / "stopped/model/generation_config.json").read_text())
    assert exported["eos_token_id"] == [2, 7, 3]  # the special token ended turns, and the word is no EOS


@pytest.mark.parametrize(
    ("typed", "strings", "ids"),
    [
        ("</answer>", ("</answer>",), ()),
        ("\n", ("\n",), ()),
        (r'["\n\nUser: ","\\neq","\boxed{"]', ("\n\nUser: ", r"\neq", r"\boxed{"), ()),
        ('[2,"x","2","no"]', ("x", "2", "no"), (2,)),
        ("0", (), (0,)),
        ("[</answer>,2]", ("</answer>",), (2,)),
        (" Human ", (" Human ",), ()),
    ],
)
def test_the_setting_reads_from_the_command_line_and_back_from_a_runs_config(tmp_path, typed, strings, ids):
    config = load_config([*REQUIRED, f"rollout.stop={typed}"])
    (tmp_path / "config.yaml").write_text(config_to_yaml(config))
    for rollout in (config.rollout, ConfigLoader(files=[tmp_path]).load(Overrides()).rollout):
        assert (rollout.stop_strings, rollout.stop_token_ids) == (strings, ids)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (['rollout.stop=["a",""]'], "empty string"),
        (["rollout.stop=true"], "strings and token ids, and not True"),
        (["rollout.stop=[[1,2]]"], r"strings and token ids, and not \[1, 2\]"),
        (["rollout.stop=-1"], "strings and token ids, and not -1"),
        (["rollout.stop=" + "a" * 1001], "over 1,000 characters"),
        (["rollout.stop=50"], "token id 50, and those of .* are 0 to 49"),
        (["rollout.stop=a", "task=sft"], "rollout.stop would have no effect, because no validation samples"),
        (["rollout.stop=a", "task=reward_model"], "rollout.stop would have no effect, because task is reward_model"),
    ],
)
def test_a_bad_or_unused_stop_is_refused(zoo, settings, message):
    with pytest.raises(UserError, match=message):
        open_with_tokenizer(load_config([*REQUIRED, f"model.path={zoo / 'llama'}", *settings]))
