"""One GPU, no network: PPO at real widths beside plain Transformers. The method is in docs/performance.md.

Each part runs in a process of its own, and appends its figures to the output file as it gets them. One that fails or
hangs is noted there, and the next goes on.
"""

import argparse
import json
import multiprocessing
import os
import sys
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MODELS = ("Qwen2.5-0.5B", "Qwen2-7B", "small")
PARTS = ("step", "decode", "peer")


@dataclass(frozen=True)
class Results:
    """The lines of the output file that belong to one part of one run."""

    file: Path
    run: str  # when it began
    model: str
    part: str

    def write(self, **figures: Any) -> None:
        with self.file.open("a") as lines:
            print(json.dumps({"run": self.run, "model": self.model, "part": self.part} | figures), file=lines)
        shown = (f"{name}={round(value, 3) if isinstance(value, float) else value}" for name, value in figures.items())
        print(f"{self.model}, {self.part}: {', '.join(shown)}", flush=True)

    def read(self, name: str) -> Any:
        """Return the last value that was written under a name, or None."""
        lines, key = map(json.loads, self.file.read_text().splitlines()), (self.run, self.model, self.part)
        own = [line for line in lines if (line["run"], line["model"], line["part"]) == key]
        return next((line[name] for line in reversed(own) if name in line), None)


def run_part(results: Results, arguments: argparse.Namespace) -> bool:
    """Run one part in a new process, and return whether it finished."""
    process = multiprocessing.get_context("spawn").Process(target=_in_own_process, args=(results, arguments))
    process.start()
    process.join(arguments.timeout)
    if process.is_alive():
        process.kill()
        process.join()
        results.write(error=f"not done after {arguments.timeout:g} s")
    elif process.exitcode and not results.read("error"):
        results.write(error=f"ended with status {process.exitcode}")
    return process.exitcode == 0


def _in_own_process(results: Results, arguments: argparse.Namespace) -> None:
    try:
        import gpu_parts  # only here, so that the main process never holds the GPU

        gpu_parts.run(results.model, results.part, arguments, results.write)
    except Exception as error:
        results.write(error="".join(traceback.format_exception_only(error)).strip())
        raise


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS[:2], help="small tries this script")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="ours twice, and Transformers")
    parser.add_argument("--output", type=Path, default=Path("outputs/gpu-benchmark.jsonl"), help="is appended to")
    parser.add_argument("--timeout", type=float, default=480, help="seconds for one part")
    parser.add_argument("--layers", type=int, help="if not given, as many as fit")
    parser.add_argument("--prompts", type=int, default=64, help="in a step")
    parser.add_argument("--responses", type=int, default=4, help="to a prompt")
    parser.add_argument("--prompt-tokens", type=int, default=256, help="of every prompt")
    parser.add_argument("--tokens", type=int, default=256, help="of a response on average; at most thrice that")
    parser.add_argument("--max-tokens", type=int, default=8192, help="of our micro-batch")
    return parser.parse_args()


def main() -> None:
    arguments, run, all_finished = parse_arguments(), time.strftime("%Y-%m-%d %H:%M:%S"), True
    os.environ.update(TRANSFORMERS_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1")
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    arguments.output.touch()
    for model in arguments.models:
        results = {part: Results(arguments.output, run, model, part) for part in (*PARTS, "comparison")}
        finished = {part for part in arguments.parts if run_part(results[part], arguments)}
        all_finished &= finished == set(arguments.parts)
        if {"step", "peer"} <= finished:
            ours, theirs = (results[part].read("tokens_per_second") for part in ("step", "peer"))
            results["comparison"].write(speed_over_transformers=ours / theirs)
    sys.exit(0 if all_finished else f"Some parts failed. See {arguments.output}.")


if __name__ == "__main__":
    main()
