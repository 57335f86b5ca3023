"""Run a command on simulated GPUs."""

import argparse
import os
import sys

from tests.simulated_gpu.build import simulated_environment


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulated_gpu", description=__doc__)
    parser.add_argument("--gpus", type=int, default=8)
    parser.add_argument("--gpu-memory", type=float, default=80, metavar="GIB")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    if not arguments.command:
        parser.error("give a command to run")
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    os.environ.update(simulated_environment(arguments.gpus, arguments.gpu_memory))
    print(f"Running on {arguments.gpus} simulated GPUs. This is not a GPU run.", file=sys.stderr)
    os.execvp(arguments.command[0], arguments.command)


if __name__ == "__main__":
    main()
