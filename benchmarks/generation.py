"""Generation beside llama.cpp and Transformers' `generate`. The method is in docs/performance.md."""

import argparse
import time
from typing import Any

from harness import GSM8K, MODEL, gsm8k_rows, measure, processor, use_peer  # isort: skip
from limits import generation_limit
from transformers import AutoModelForCausalLM, AutoTokenizer

from megarlhf import build_actor
from megarlhf.data.row_formats import GSM8K_INSTRUCTION
from megarlhf.rollout.engine import HybridEngine
from megarlhf.rollout.sampling import SamplingParams

_PREFILL_TOKENS = 1024  # whose activations stay in a CPU's cache


def ours(prompts: list[list[int]], tokens: int, at_a_time: int, dtype: str) -> dict[str, Any]:
    actor = build_actor(MODEL, dtype=dtype)
    actor.model.pretrained.eos_ids = frozenset()  # all sides write all their tokens
    engine = HybridEngine(actor, 1, 0.6, at_a_time, _PREFILL_TOKENS)
    for some in (prompts[:8], prompts[8:14]):  # whatever is compiled is then compiled for any size
        engine.generate(some, SamplingParams(1, 24))
    start = time.perf_counter()
    rollout = engine.generate(prompts, SamplingParams(1, tokens))
    seconds = time.perf_counter() - start
    assert len(rollout.log_probs) == len(prompts) * tokens
    batches = (rollout.groups[first : first + at_a_time] for first in range(0, len(prompts), at_a_time))
    limit = sum(sum(generation_limit(actor.model.weight_map, groups, actor.dtype)) for groups in batches)
    return {"seconds": [seconds], "limit": limit}


def llama_cpp(prompts: list[list[int]], tokens: int, at_a_time: int, precision: str, attention: str) -> dict[str, Any]:
    use_peer("llama-cpp")
    from llama_cpp_peer import measure_generation

    return measure_generation(MODEL, precision, prompts, tokens, at_a_time, attention == "flash")


def transformers(prompts: list[list[int]], tokens: int, batch: int, cache: str, dtype: str) -> dict[str, Any]:
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype),
        AutoTokenizer.from_pretrained(MODEL),
    )
    model.generation_config.eos_token_id = None

    def generate(some: list[list[int]], count: int) -> None:
        inputs = tokenizer.pad({"input_ids": some}, padding_side="left", return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=count, do_sample=True, top_k=0, cache_implementation=cache)
        assert ids.shape[1] == inputs.input_ids.shape[1] + count

    generate(prompts[:4], 2)
    prompts, start = sorted(prompts, key=len), time.perf_counter()  # sorted, for less padding
    for at in range(0, len(prompts), batch):
        generate(prompts[at : at + batch], tokens)
    return {"seconds": [time.perf_counter() - start]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=GSM8K, help="GSM8K")
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--at-a-time", type=int, default=64, help="the most sequences that are decoded together")
    parser.add_argument("--dtype", default="bfloat16", help="of our side and of Transformers")
    parser.add_argument("--llama-cpp", nargs="*", default=["bf16:flash", "bf16:plain", "f16:flash", "f32:flash"])
    parser.add_argument("--transformers", nargs="*", default=["16:dynamic", "32:dynamic", "64:dynamic", "32:static"])
    arguments, tokenizer = parser.parse_args(), AutoTokenizer.from_pretrained(MODEL)
    texts = [f"{row['question']}\n{GSM8K_INSTRUCTION}" for row in gsm8k_rows(arguments.data, arguments.prompts)]
    chats = [[{"role": "user", "content": text}] for text in texts]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    print(f"{processor()}. The prompts have {sum(map(len, prompts))} tokens")
    work = prompts, arguments.tokens
    tokens = arguments.prompts * arguments.tokens
    our = measure("megarlhf", ours, *work, arguments.at_a_time, arguments.dtype)
    print(f"  {tokens / our.mean:.0f} tokens/s. Limit: {our.limit:.1f} s")
    seconds = {
        "llama.cpp": [
            measure(f"llama.cpp, {setting}", llama_cpp, *work, arguments.at_a_time, *setting.split(":")).mean
            for setting in arguments.llama_cpp
        ],
        "Transformers": [
            measure(f"Batches of {size}, {cache}", transformers, *work, int(size), cache, arguments.dtype).mean
            for size, cache in (setting.split(":") for setting in arguments.transformers)
            if int(size) <= arguments.at_a_time
        ],
    }
    for name, of_peer in seconds.items():
        if best := min(of_peer, default=0):
            print(f"{name} at its best: {tokens / best:.0f} tokens/s. Ours runs at {best / our.mean:.2f} x its speed")


if __name__ == "__main__":
    main()
