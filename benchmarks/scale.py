"""One rank of a large job, with no weights and no other rank: what it takes to plan its roles and its reshard.

python benchmarks/scale.py +experiment=deepseek_v3 --ranks 512
"""

import argparse

from harness import measured  # isort: skip
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from megarlhf.config.load import load_config
from megarlhf.engine.roles import Actor
from megarlhf.models.pretrained import Pretrained
from megarlhf.models.transformer import Transformer
from megarlhf.planning.placement import generation_layout, place
from megarlhf.rollout import engine


class MetaActor(Actor):
    def _load(self, offload: bool, training: None) -> None:
        model = self.model = Transformer(self.pretrained, self.weight_map, self.mesh, self.dtype)
        shapes = model.shapes.items()
        model.set_parameters(
            {name: torch.empty(shape, dtype=model.dtype_of(name), device="meta") for name, shape in shapes}
        )


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("overrides", nargs="+")
    parser.add_argument("--ranks", type=int, default=512)
    parser.add_argument("--rank", type=int, default=301)
    arguments = parser.parse_args()
    dist.init_process_group("fake", rank=arguments.rank, world_size=arguments.ranks, store=FakeStore())
    config = load_config(arguments.overrides)
    source = Pretrained(config.model.path, seed=0, config_only=True)
    layout, ranks = place(config, "actor", source.architecture, arguments.ranks)
    generation = generation_layout(config, source.architecture, len(ranks))

    with measured("Weight map, process groups and the model on the meta device"):
        actor = MetaActor(source, layout, torch.bfloat16, config.actor.ppo_max_token_len_per_gpu, ranks=ranks)
    with measured("The same for generation, and the reshard's plan"):
        hybrid = engine.HybridEngine(actor, generation.tp, 0.6, 1024, 16384, generation.ep)
        transfer = hybrid.resharder.transfer
        rounds = len(transfer.plan_rounds())
    print(f"It holds {sum(weight.nbytes for weight in actor.model.weights.values())} bytes of weights")
    for verb, side in (("receives", transfer.incoming), ("sends", transfer.outgoing)):
        size = sum(
            actor.model.holders.box_bytes(move.held.tensor, move.box, 2) for moves in side.values() for move in moves
        )
        print(f"It {verb} {size} bytes, with {len(side)} ranks, in {rounds} rounds")


if __name__ == "__main__":
    main()
