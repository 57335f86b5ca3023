"""What the suite over all families runs, on any ranks. A model's folder is named after its `model_type`."""

import random
from dataclasses import replace
from functools import cache

import torch

from megarlhf import Layout
from megarlhf.models.families import use_family_file
from megarlhf.models.pretrained import Pretrained
from tests.support import cases, oracle, turns
from tests.support.models import REWARD, WORDS, write_rows
from tests.support.processes import ROOT
from tests.support.published import PUBLISHED_SPECIMENS
from tests.support.specimens import GROUPS, TEXT_SPECIMENS, USERS_SPECIMEN
from tests.support.vision import VISION_SPECIMENS

USERS_FILE = ROOT / "examples/lfm2.py"
SPECIMENS = {one.model_type: one for one in (*TEXT_SPECIMENS, *PUBLISHED_SPECIMENS, *VISION_SPECIMENS, USERS_SPECIMEN)}
SHORT_EPISODES = replace(turns.SAMPLING, n=2, max_tokens=30)


def save_all(root, aligned=False):
    """Return a folder with a model of each family, a few prompts and a reward function."""
    for name, specimen in SPECIMENS.items():
        specimen.save(root / name, aligned)
    return write_inputs(root)


def write_inputs(root):
    """Return a folder with the prompts and the reward function of `ppo_settings`."""
    draw = random.Random(0)
    rows = [{"prompt": " ".join(draw.choices(WORDS[8:], k=size)), "ground_truth": "w25"} for size in (1, 9, 3, 14)]
    write_rows(root / "train.jsonl", rows)
    (root / "reward.py").write_text(REWARD)
    return root


def with_users_file(function, *arguments):
    """Call a function while the family of examples/lfm2.py is known."""
    use_family_file(str(USERS_FILE))
    try:
        return function(*arguments)
    finally:
        use_family_file(None)


def has_experts(path):
    return with_users_file(Pretrained, path, "", None, True).architecture.moe is not None


def vocab_of(path):
    """The tokens that a distribution is over: the tokenizer's, which may be fewer than the embedding's rows."""
    return with_users_file(Pretrained, path).vocab_size


@cache
def transformers_model(path):
    return oracle.load(path)


@cache
def learned_by_transformers(path):
    """The log-probs of `GROUPS`, and the gradients of `cases.objective`, one unpacked sequence at a time."""
    model = transformers_model(path)
    log_probs, entropies = oracle.log_probs_and_entropy(model, GROUPS, cases.TEMPERATURE, vocab_of(path))
    cases.objective(log_probs, entropies, torch.arange(len(log_probs))).backward()
    gradients = {key: weight.grad for key, weight in model.named_parameters() if weight.grad is not None}
    return log_probs.detach(), oracle.as_stored(gradients)


def learn(path, layout, recompute=False, dtype=torch.float32):
    """A forward pass and one update. A micro-batch holds the long group, or the two short ones."""
    return with_users_file(cases.learn, path, layout, GROUPS, 1, 90 // layout.cp, dtype, recompute)


def play(path, layout=None, dtype=torch.float32):
    """Episodes that outgrow every window, with the trainer's log-probs of them."""
    return with_users_file(turns.play, path, layout or Layout(), None, dtype, False, SHORT_EPISODES)[:2]


def ppo_settings(path, folder):
    """PPO with a critic and a reference, for two steps."""
    root = path.parent
    return [
        *(f"model.path={path}", f"model.family={USERS_FILE}", "model.dtype=float32", "data.apply_chat_template=false"),
        *(
            f"data.train_files={root / 'train.jsonl'}",
            f"reward.function={root / 'reward.py'}:score",
            "reward.workers=0",
        ),
        *("data.train_batch_size=2", "data.max_prompt_length=40", "data.max_response_length=7", "rollout.n=2"),
        *("actor.optim.lr=1e-3", "actor.optim.eps=1e-5", "critic.optim.lr=1e-3", "critic.optim.eps=1e-5"),
        *(f"trainer.output_dir={folder}", "trainer.total_steps=2", "trainer.save_rollouts=true"),
    ]


def rounding(gradients):
    """How far gradients in fp32 may differ."""
    return 1e-5 * max(float(gradient.abs().max()) for gradient in gradients.values())
