"""Episodes whose tool takes 0 to 2 s, beside rollouts that wait for all episodes at each turn.

The method is in docs/performance.md. The tool and its parser are in slow_tool.py.
"""

import argparse
import json
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from harness import MODEL  # isort: skip
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, PreTrainedTokenizerFast

from megarlhf.config.load import load_config
from megarlhf.data.group import responses_of
from megarlhf.rollout.distribution import Prompts
from megarlhf.rollout.engine import HybridEngine, Rollout
from megarlhf.rollout.sampling import SamplingParams
from megarlhf.rollout.turns import Reply, Responder, Turn
from megarlhf.run.inputs import read_inputs
from megarlhf.run.parts import Parts

TOOL_FILE = Path(__file__).with_name("slow_tool.py")
TOPICS = ["the sea", "a long journey by train", "how bread is made", "the first day of winter"]
TEMPLATE = (
    "{% for tool in tools %}{{ tool.function.description }} {% endfor %}"
    "{% for message in messages %}{{ message.role }} {{ message.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


class LockStepResponder:
    """Holds back the replies to a round of turns until all of them are ready.

    The calls start once all of the round's turns are sampled or, with `calls_early`, each as soon as its own is.
    """

    def __init__(self, responder: Responder, num_episodes: int, calls_early: bool) -> None:
        self._responder = responder
        self._num_unfinished = num_episodes
        self._calls_early = calls_early
        self._held_turns: list[Turn] = []
        self._held_replies: list[Reply] = []

    def submit(self, turn: Turn) -> None:
        self._held_turns.append(turn)
        if self._calls_early or len(self._held_turns) == self._num_unfinished:
            while self._held_turns:
                self._responder.submit(self._held_turns.pop())

    def collect(self, timeout: float) -> list[Reply]:
        self._held_replies += self._responder.collect(timeout)
        if len(self._held_replies) < self._num_unfinished:
            return []
        replies, self._held_replies = self._held_replies, []
        self._num_unfinished = sum(bool(reply.tokens) for reply in replies)
        return replies


class LockStepEngine:
    """The same engine, with its KV cache kept across turns, behind a `LockStepResponder`."""

    def __init__(self, engine: HybridEngine, calls_early: bool) -> None:
        self._engine = engine
        self._calls_early = calls_early

    def generate(
        self, prompts: Prompts, sampling: SamplingParams, routes: bool, responder: Responder, drafts: Any
    ) -> Rollout:
        lock_step = LockStepResponder(responder, len(prompts) * sampling.n, self._calls_early)
        return self._engine.generate(prompts, sampling, routes, lock_step, drafts)


def settings_of_small_model(folder: Path, turn_tokens: int, turns: int) -> list[str]:
    """Save a random model that is about as likely to end its turn as to write any other of `turn_tokens` tokens."""
    words = ["</s>", "<unk>", *(f"w{number}" for number in range(turn_tokens - 2))]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokens = {"vocab_size": turn_tokens, "bos_token_id": None, "eos_token_id": 0, "max_position_embeddings": 2**16}
    LlamaConfig(**sizes, **tokens, architectures=["LlamaForCausalLM"]).save_pretrained(folder)
    return [f"model.path={folder}", "model.random_weights=true", f"data.max_response_length={3 * turn_tokens * turns}"]


def settings_of_real_model(turns: int) -> list[str]:
    """Return the settings under which each turn of SmolLM2's is a clause."""
    return [f"model.path={MODEL}", 'rollout.stop=[".",",",":","\\n"]', f"data.max_response_length={60 * turns}"]


def tokens_if_prefilled_anew(rollout: Rollout) -> int:
    """Return the tokens that would be prefilled if each later turn began with an empty KV cache."""
    total = sum(len(group.prompt) for group in rollout.groups)
    for group in rollout.groups:
        for response in responses_of([group]):
            mask = [True] if response.loss_mask is None else response.loss_mask
            total += sum(len(group.prompt) + at for at in range(1, len(mask)) if mask[at] and not mask[at - 1])
    return total


def compare(settings: list[str], arguments: Any) -> None:
    """Play the same episodes in all three ways, and print two lines for each seed."""
    config = load_config(settings)
    inputs = read_inputs(config)
    generator = Parts(config, inputs).generator
    engine = generator.engine
    examples = list(inputs.train)
    engine.generate([examples[0].prompt.ids], SamplingParams(1, 2))
    for seed in arguments.seeds:
        seconds = []
        rollouts = []
        for way in (engine, LockStepEngine(engine, calls_early=False), LockStepEngine(engine, calls_early=True)):
            generator.engine = way
            start = time.perf_counter()
            sampled = generator.sample(examples, replace(generator.sampling, seed=seed))
            seconds.append(time.perf_counter() - start)
            rollouts.append(sampled.rollout)
        ours, lock_step, early = seconds
        episodes = list(zip(*(responses_of(rollout.groups) for rollout in rollouts), strict=True))
        print(
            f"{config.rollout.max_turns} turns, seed {seed}: {ours:.1f} s. In lock step {lock_step:.1f} s "
            f"({lock_step / ours:.2f} x), and with early calls {early:.1f} s ({early / ours:.2f} x).\n"
            f"  Prefilled {rollouts[0].prefill_tokens} tokens; without the KV cache it would be "
            f"{tokens_if_prefilled_anew(rollouts[0])}. {sum(a == b == c for a, b, c in episodes)} of {len(episodes)} "
            f"episodes are the same, with {sampled.episode_metrics['episodes/num_turns/mean']:.1f} turns and "
            f"{fmean(response.num_trained for response, _, _ in episodes):.0f} sampled tokens on average.",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--real-model", action="store_true", help="SmolLM2-135M in place of a small random model")
    parser.add_argument("--turn-tokens", type=int, default=200, help="the random model's mean for a turn")
    parser.add_argument("--n", type=int, default=4, help="episodes from each of four prompts")
    parser.add_argument("--turns", type=int, nargs="+", default=[4, 8, 16])
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        data_file = Path(folder, "prompts.jsonl")
        rows = [{"prompt": f"Write a story about {topic}.", "ground_truth": "0"} for topic in TOPICS]
        data_file.write_text("".join(json.dumps(row) + "\n" for row in rows))
        for turns in arguments.turns:
            if arguments.real_model:
                model = settings_of_real_model(turns)
            else:
                model = settings_of_small_model(Path(folder, "model"), arguments.turn_tokens, turns)
            episodes = [f"rollout.tools={TOOL_FILE}", f"rollout.tool_parser={TOOL_FILE}:call_at_every_turn"]
            episodes += [f"rollout.max_turns={turns}", f"rollout.n={arguments.n}", "reward.function=gsm8k"]
            compare([*model, *episodes, f"data.train_files={data_file}", "algorithm.adv_estimator=grpo"], arguments)


if __name__ == "__main__":
    main()
