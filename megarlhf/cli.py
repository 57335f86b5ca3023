"""The `megarlhf` command. It runs alone, or as every rank of a torchrun job."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from contextlib import suppress

from megarlhf.config.reference import describe_settings
from megarlhf.errors import SharedError, UserError

log = logging.getLogger("megarlhf")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="megarlhf", description="RLHF on Megatron-core.")
    commands = parser.add_subparsers(dest="command", required=True)
    train = commands.add_parser(
        "train", help="train a model", epilog=describe_settings(), formatter_class=argparse.RawDescriptionHelpFormatter
    )
    train.add_argument("overrides", nargs="*", metavar="key=value", help="+experiment=NAME, and the settings below")
    train.add_argument("--config-dir", metavar="DIR", help="a folder with your own experiment/NAME.yaml")
    arguments, later = parser.parse_known_args(argv)  # overrides may stand on both sides of a flag
    rank = int(os.environ.get("RANK", 0))
    _set_up_output(rank)
    try:
        _train(arguments.overrides + later, arguments.config_dir)
    except UserError as error:
        shared = isinstance(error, SharedError)
        if rank == 0 or not shared:
            print(f"megarlhf: error: {error}", file=sys.stderr, flush=True)
        if shared:
            _leave_together()
        # torchrun writes a report on every rank that fails. One a node is enough to fail the job.
        sys.exit(0 if shared and int(os.environ.get("LOCAL_RANK", 0)) else 2)


def _train(overrides: list[str], config_dir: str | None) -> None:
    """Imports come as late as they can, so that a mistyped key is refused without waiting for Megatron."""
    from megarlhf.config.load import load_config
    from megarlhf.parallel.world import world

    config = world().together(lambda: load_config(overrides, config_dir))
    from megarlhf.trainers.run import train

    train(config)


def _leave_together() -> None:
    """torchrun ends all ranks when one fails, so none may exit before rank 0 has said why."""
    from megarlhf.parallel.world import world

    with suppress(SharedError):  # the job could not form
        world().gather(None)


def _set_up_output(rank: int) -> None:
    """Rank 0 speaks for the job, and other libraries keep to errors unless their own variables say otherwise."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("megarlhf: %(message)s"))
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.ERROR if rank else logging.INFO)
