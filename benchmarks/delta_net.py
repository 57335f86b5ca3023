"""A gated delta net's time and memory in one update, by length and by responses, beside Transformers' on CPU.

python benchmarks/delta_net.py

The model is one Qwen3.5 layer with a delta net, with 2 key heads and 4 value heads of the published size, 128. Its MLP
and its vocabulary are so small that they hardly count. Memory is the peak of the tensors that an update allocates.
"""

import argparse
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from itertools import accumulate

import harness  # noqa: F401 (it hides any GPU)
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from megarlhf import Group, Layout
from megarlhf.config.sections.roles import TrainedConfig
from megarlhf.engine.roles import Actor
from megarlhf.models.pretrained import Pretrained
from megarlhf.parallel.world import reuse_freed_memory

CONFIG = {"hidden_size": 256, "intermediate_size": 32, "vocab_size": 64, "num_hidden_layers": 1}
CONFIG |= {"layer_types": ["linear_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 4}
RESPONSE_TOKENS = 64
REPEATS = 3


def our_update(actor: Actor, group: Group) -> None:
    actor.optimizer_step([group], actor.head(1.0), lambda outputs, index: (outputs.sum(), {}), lr=0)


def transformers_update(model: torch.nn.Module, group: Group) -> None:
    """Forward and backward of each response with its own copy of the prompt, one at a time, which is its faster way."""
    for response in group.responses:
        tokens = torch.tensor([[*group.prompt, *response]])
        logits = model(tokens[:, :-1], logits_to_keep=len(response), use_cache=False).logits
        torch.nn.functional.cross_entropy(logits[0], tokens[0, -len(response) :]).backward()


def least_seconds(update: Callable[[], None]) -> float:
    return min(timeit.repeat(update, number=1, repeat=REPEATS))


def peak_mib(update: Callable[[], None]) -> float:
    with torch.profiler.profile(profile_memory=True) as profile:
        update()
    events = profile.profiler.kineto_results.events()
    changes = sorted((event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]")
    return max(accumulate(size for _, size in changes)) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[1024, 2048, 4096, 8192], help="of the prompt")
    lengths = parser.parse_args().lengths
    reuse_freed_memory()
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_5_text", **CONFIG))
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        actor = Actor(Pretrained(folder), Layout(), torch.float32, 2 * max(lengths), training=TrainedConfig())

    for length, num_responses in [*((length, 1) for length in lengths), (lengths[-1], 4)]:
        prompt, responses = (torch.randint(64, size).tolist() for size in ([length], [num_responses, RESPONSE_TOKENS]))
        group = Group(prompt, responses)
        ours = partial(our_update, actor, group)
        seconds = least_seconds(ours)
        peer_seconds = least_seconds(partial(transformers_update, model, group))
        print(
            f"{length} + {num_responses} x {RESPONSE_TOKENS} tokens: {seconds:.3f} s, {peak_mib(ours):.0f} MiB. "
            f"Transformers: {peer_seconds:.3f} s, {peer_seconds / seconds:.1f} times as long",
            flush=True,
        )


if __name__ == "__main__":
    main()
