"""One PPO step with a critic, beside TRL's, on the CPU in fp32. The method is in docs/benchmarks.md."""

import argparse
import json
import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import Any

os.environ.update(
    CUDA_VISIBLE_DEVICES="",
    TRANSFORMERS_VERBOSITY="error",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    TRL_EXPERIMENTAL_SILENCE="1",
)

import torch

from megarlhf.config.load import load_config
from megarlhf.config.schema import Config
from megarlhf.data.files import read_rows
from megarlhf.monitoring.speed import forward_flops, peak_flops
from megarlhf.parallel.world import reuse_freed_memory
from megarlhf.rewards import gsm8k
from megarlhf.trainers.setup import read_inputs

MODEL, PROMPTS, RESPONSES, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 4, 4, 64


def ours(config: Config, arguments: argparse.Namespace) -> dict[str, Any]:
    from megarlhf import Group
    from megarlhf.trainers.ppo import PPO

    inputs = read_inputs(config)
    inputs.models["actor"].eos_ids = frozenset()  # both sides write all their tokens
    task = PPO(config, inputs)
    steps = [task.step(step)[0] for step in range(1, arguments.steps + 2)][1:]
    assert all(step["response_length/mean"] == TOKENS for step in steps)
    groups = [Group(prompt.ids, [[0] * TOKENS] * RESPONSES) for prompt in inputs.train]
    # Generation and the reference are a pass each, and each update three. The critic's passes have no large head.
    actor = forward_flops(task.actor.model.weight_map, groups)
    critic = actor - 2 * task.actor.model.head_weight.numel() * PROMPTS * RESPONSES * TOKENS
    return {
        "seconds": [step["timing_s/step"] for step in steps],
        "phases": {tag[9:]: round(fmean(s[tag] for s in steps), 1) for tag in steps[0] if tag.startswith("timing_s/")},
        "limit": (5 * actor + 3 * critic) / peak_flops(torch.float32),
    }


def trl(config: Config, arguments: argparse.Namespace) -> dict[str, Any]:
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, PrinterCallback, TrainerCallback
    from trl.experimental.ppo import PPOConfig, PPOTrainer, ppo_trainer

    inputs = read_inputs(config)
    tokenizer, ends = inputs.models["actor"].tokenizer, []
    tokenizer.pad_token, tokenizer.padding_side = "<empty_output>", "left"  # TRL masks by token id: the pad is not EOS
    truths = {tuple(prompt.ids): prompt.ground_truth for prompt in inputs.train}
    stand_in, by_model = torch.nn.Identity(), ppo_trainer.get_reward

    def get_reward(model: Any, ids: torch.Tensor, pad: int, prompt_length: int) -> Any:
        """TRL takes no reward function, so this puts ours where its reward model would run."""
        if model is not stand_in:
            return by_model(model, ids, pad, prompt_length)
        assert ids.shape[1] - prompt_length == TOKENS
        prompts = [tuple(token for token in row[:prompt_length] if token != pad) for row in ids.tolist()]
        texts = tokenizer.batch_decode(ids[:, prompt_length:], skip_special_tokens=True)
        return (
            None,
            torch.tensor([gsm8k.score("", t, truths[p], None) for p, t in zip(prompts, texts, strict=True)]),
            None,
        )

    ppo_trainer.get_reward = get_reward
    batch = PROMPTS * RESPONSES
    data = Dataset.from_dict({"input_ids": [prompt.ids for prompt in inputs.train] * RESPONSES})
    settings = PPOConfig(
        output_dir=config.trainer.output_dir,
        total_episodes=batch * (arguments.steps + 1),
        per_device_train_batch_size=arguments.trl_micro_batch,
        gradient_accumulation_steps=batch // arguments.trl_micro_batch,
        local_rollout_forward_batch_size=batch,
        response_length=TOKENS,
        num_ppo_epochs=1,
        num_mini_batches=1,
        temperature=1.0,
        learning_rate=config.actor.optim.lr,
        kl_coef=config.algorithm.kl_ctrl.kl_coef,
        num_sample_generations=0,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    policy, reference = (AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32) for _ in range(2))
    critic = AutoModelForSequenceClassification.from_pretrained(MODEL, dtype=torch.float32, num_labels=1)

    class Clock(TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            ends.append(time.perf_counter())

    trainer = PPOTrainer(
        settings, tokenizer, policy, reference, stand_in, data, critic, eval_dataset=data, callbacks=[Clock()]
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return {"seconds": [end - start for start, end in pairwise(ends)]}


def measure(side: Any, config: Config, arguments: argparse.Namespace) -> SimpleNamespace:
    reuse_freed_memory()  # what our trainer asks of malloc; TRL gets the same
    result = side(config, arguments)
    return SimpleNamespace(**result, gib=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="hf://datasets/openai/gsm8k/main/train-00000-of-00001.parquet", help="GSM8K")
    parser.add_argument("--steps", type=int, default=2, help="timed steps, after one to warm up")
    parser.add_argument("--trl-micro-batch", type=int, default=4, choices=(1, 2, 4, 8, 16))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "prompts.jsonl")
        data.write_text(
            "".join(json.dumps(row.columns) + "\n" for row in read_rows(arguments.data, "--data")[:PROMPTS])
        )
        sizes = f"data.train_batch_size={PROMPTS} rollout.n={RESPONSES} data.max_response_length={TOKENS}"
        files = f"model.path={MODEL}", f"data.train_files={data}", f"trainer.output_dir={folder}"
        config = load_config([*files, *sizes.split(), f"trainer.total_steps={arguments.steps + 1}"])
        results = {}
        for name, side in (("megarlhf", ours), ("TRL", trl)):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                result = results[name] = process.submit(measure, side, config, arguments).result()
            each = ", ".join(f"{seconds:.1f}" for seconds in result.seconds)
            print(
                f"{name}: {fmean(result.seconds):.1f} s a step ({each}), peak memory {result.gib:.1f} GiB", flush=True
            )
    print(f"megarlhf by phase: {results['megarlhf'].phases}")
    print(f"Limit, from needed FLOPs at the measured matrix rate: {results['megarlhf'].limit:.1f} s")
    print(f"Speed: {fmean(results['TRL'].seconds) / fmean(results['megarlhf'].seconds):.2f} x TRL's")


if __name__ == "__main__":
    main()
