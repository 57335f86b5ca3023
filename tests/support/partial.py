"""Runs with partial rollouts, on the small world of `episodes.py`, whose responses have lengths of all kinds."""

from pathlib import Path

from megarlhf.parallel.world import world as job
from tests.support import episodes

# Both draw from the global generators, and the environment holds an object of another class of its file.
DRAWING_CODE = '''
import random, numpy

def hint(extra_info) -> str:
    """w31"""
    return f"w{random.randrange(20, 30)}"

class _Secret:
    def __init__(self):
        self.word = f"w{random.randrange(20, 30)}"

class DrawingGame(Game):
    def __init__(self, ground_truth, extra_info):
        super().__init__(ground_truth, extra_info)
        self._drawn = _Secret()

    async def step(self, message):
        reply, reward = await super().step(message)
        return reply and f"{reply} {self._drawn.word} w{numpy.random.randint(20, 30)}", reward + random.random()

def _by_words(solution_str, **rest):
    return sum(word < "w3" for word in solution_str.split()) / 3 - 0.5
'''


def build_world(root):
    episodes.build_world(root)
    with (root / "user_code.py").open("a") as file:
        file.write(DRAWING_CODE)
    return root


def settings(world, folder, overrides=""):
    """Six steps of PPO with a critic and a reference, on single turns."""
    with_episodes = ("rollout.tools", "rollout.env", "rollout.max_turns")
    return [
        *(one for one in episodes.settings(world, folder, validates=False) if not one.startswith(with_episodes)),
        f"reward.function={world / 'user_code.py'}:_by_words",
        *("data.max_response_length=14", "rollout.n=2", "rollout.tokens_per_step=4", "trainer.total_steps=6"),
        *overrides.split(),
    ]


def episode_settings(world, folder, overrides=""):
    return [
        *episodes.settings(world, folder, validates=False),
        f"rollout.env={world / 'user_code.py'}:DrawingGame",
        *("rollout.n=2", "data.train_batch_size=4", "rollout.tokens_per_step=20", "trainer.total_steps=4"),
        *overrides.split(),
    ]


def filter_settings(world, folder, overrides=""):
    sparse = f"reward.function={Path(__file__).with_name('sparse_reward.py')}:score"
    filtering = "algorithm.adv_estimator=grpo algorithm.filter_groups.enable=true algorithm.filter_groups.metric=acc"
    return settings(world, folder, f"{sparse} {filtering} data.gen_batch_size=3 {overrides}")


def remove_checkpoint(folder, step):
    """Damage a run's checkpoint, so that it resumes from the one before."""
    job().on_rank_zero((folder / f"checkpoints/step_{step}/state.json").unlink)
