"""Summarise and plot runs of the demo: python benchmarks/demo_curve.py docs/demo.png RUN_FOLDER..."""

import json
import sys
from pathlib import Path
from statistics import fmean

import matplotlib.pyplot as plt
from omegaconf import OmegaConf

WINDOW = 5  # steps; one step's KL is the mean of a few hundred tokens, and noisy


def smooth(values: list[float]) -> list[float]:
    return [fmean(values[max(end - WINDOW, 0) : end]) for end in range(1, len(values) + 1)]


def main(picture: str, *folders: str) -> None:
    figure, (rewards, kls, coefs) = plt.subplots(1, 3, figsize=(12, 3.3), layout="constrained")
    print(f"| Seed | Held-out reward | Gain | KL, second half | KL, highest {WINDOW}-step mean | KL, highest step |")
    print("|---|---|---|---|---|---|")
    for folder in map(Path, folders):
        seed = OmegaConf.load(folder / "config.yaml").trainer.seed
        first, *lines = (json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines())
        steps, kl = [line["step"] for line in lines], [line["actor/ref_kl"] for line in lines]
        before, after = first["val/score"], lines[-1]["val/score"]
        (curve,) = rewards.plot(steps, smooth([line["critic/score/mean"] for line in lines]), label=f"seed {seed}")
        rewards.plot([0, steps[-1]], [before, after], "o", color=curve.get_color())
        kls.plot(steps, smooth(kl))
        coefs.plot(steps, [line["actor/reward_kl_penalty_coeff"] for line in lines])
        summary = f"{fmean(kl[len(kl) // 2 :]):.3f} | {max(smooth(kl)):.3f} | {max(kl):.3f}"
        print(f"| {seed} | {before:.3f} → {after:.3f} | {after - before:+.3f} | {summary} |")
    rewards.set(title=f"Reward ({WINDOW}-step mean; dots are held out)")
    rewards.legend(loc="lower right")
    kls.set(title=f"KL per token ({WINDOW}-step mean; target dashed)", ylim=(0, 0.16))
    kls.axhline(0.1, color="grey", linestyle="--")
    coefs.set(title="KL coefficient", ylim=(0, None))
    for axes in figure.axes:
        axes.set_xlabel("step")
        axes.locator_params(axis="x", integer=True)
    figure.savefig(picture, dpi=90)


if __name__ == "__main__":
    main(*sys.argv[1:])
