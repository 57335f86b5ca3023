"""Episodes in the rollout engine alone: a responder whose replies follow from the turns, and come at random times."""

import random
import time

import torch

from megarlhf import Layout
from megarlhf.config.sections.roles import ActorConfig, ActorMoEConfig
from megarlhf.engine.roles import Actor
from megarlhf.models.pretrained import Pretrained
from megarlhf.parallel.world import world
from megarlhf.rollout.engine import HybridEngine
from megarlhf.rollout.sampling import SamplingParams
from megarlhf.rollout.turns import Reply
from tests.support import oracle
from tests.support.cases import block_bytes

PROMPTS = [group.prompt for group in oracle.GROUPS]
SAMPLING = SamplingParams(3, 60, stop_token_ids=tuple(range(40, 50)))


class Echo:
    """Replies with 1 to 20 tokens, at most `max_turns - 1` times."""

    def __init__(self, max_turns=4, max_delay=0.02):
        self.turns = {}  # by sequence
        self._max_turns, self._max_delay, self._due = max_turns, max_delay, []

    def submit(self, turn):
        self.turns.setdefault(turn.sequence_id, []).append(turn.tokens)
        draw = random.Random(str(turn.tokens))
        tokens = [draw.randrange(50) for _ in range(draw.randint(1, 20))]
        if len(tokens) >= turn.tokens_left or len(self.turns[turn.sequence_id]) == self._max_turns:
            tokens = []
        due = time.monotonic() + random.SystemRandom().uniform(0, self._max_delay)
        self._due.append((due, Reply(turn.sequence_id, tokens)))

    def collect(self, timeout):
        time.sleep(min(timeout, 0.001))
        now = time.monotonic()
        ready = [reply for due, reply in self._due if due <= now]
        self._due = [(due, reply) for due, reply in self._due if due > now]
        return ready


def play(path, layout=None, num_blocks=None, dtype=torch.float32, record_routes=False, sampling=SAMPLING):
    """Return a rollout of episodes, the trainer's log-probs of it, and the turns that this rank's responder got.

    With `record_routes`, the trainer replays the sampler's experts.
    """
    layout = layout or Layout()
    settings = ActorConfig(moe=ActorMoEConfig(replay_routing=record_routes))
    actor = Actor(Pretrained(path), layout, dtype, 400, training=settings)
    memory = 0.1 if num_blocks is None else (num_blocks + 0.5) * block_bytes(actor.model) / world().free_memory()
    responder = Echo()
    rollout = HybridEngine(actor, layout.tp, memory, 5, 30, layout.ep).generate(
        PROMPTS, sampling, record_routes, responder
    )
    return rollout, actor.forward(rollout.groups, actor.head(1.0)), responder.turns
