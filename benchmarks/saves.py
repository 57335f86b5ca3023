"""How long a checkpoint holds training up, in the background and in the foreground, beside a plain copy in memory.

python benchmarks/saves.py

The roles are an actor and a critic of SmolLM2-135M's size. The checkpoint goes to a folder under `--folder`.
"""

import argparse
import tempfile
import time
import timeit
from typing import Any

from harness import MODEL, measure  # isort: skip
import torch

from megarlhf.config.load import load_config


def saves(folder: str, in_background: bool) -> dict[str, Any]:
    from megarlhf.run import loop, saver

    held_up, whole = [], []
    save = saver.Saver.save

    def timed_save(self: saver.Saver, *arguments: Any) -> None:
        start = time.perf_counter()
        save(self, *arguments)
        held_up.append(time.perf_counter() - start)
        self.wait()  # a real step is longer than the writing, and this one is not
        whole.append(time.perf_counter() - start)

    saver.Saver.save = timed_save
    with tempfile.TemporaryDirectory(dir=folder) as run:
        settings = ["+experiment=tiny", f"model.path={MODEL}", "data.val_files=null", "data.train_batch_size=1"]
        settings += ["data.max_response_length=2", "trainer.total_steps=4", "trainer.save_freq=1"]
        settings += ["trainer.keep_checkpoints=1", f"trainer.async_save={in_background}", f"trainer.output_dir={run}"]
        output = loop.train(load_config(settings))
        size = sum(file.stat().st_size for file in output.glob("checkpoints/step_4/**/*.distcp"))
    return {"seconds": held_up[:-1], "whole": whole[:-1], "size": size}  # a run always waits for its last save


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default=".", help="on the disk to measure")
    folder = parser.parse_args().folder
    foreground = measure("Held up by a save in the foreground", saves, folder, False)
    background = measure("Held up by a save in the background", saves, folder, True)
    source, target = torch.ones(2, background.size // 4)
    limit = min(timeit.repeat(lambda: target.copy_(source), number=1, repeat=3))
    print(f"That is {background.mean / foreground.mean:.2f} of the time. Whole after {max(background.whole):.1f} s")
    print(f"Limit: {limit:.2f} s to copy {background.size / 1e9:.1f} GB in memory")


if __name__ == "__main__":
    main()
