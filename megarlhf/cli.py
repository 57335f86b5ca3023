"""The `megarlhf` command. It runs alone, or as every rank of a torchrun job."""

import argparse
import logging
import math
import os
import re
import sys
from collections.abc import Sequence
from typing import NoReturn

from megarlhf.config.reference import describe_settings
from megarlhf.config.schema import DTYPES
from megarlhf.errors import SharedError, UserError

log = logging.getLogger("megarlhf")

_WITH_SETTINGS = {
    "train": "train a model",
    "check-data": "show how the data files would be read",
    "plan": "estimate a run's memory from config.json alone, and list the layouts that fit",
}
_MOST_GPUS = 16384


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="megarlhf", description="RLHF on Megatron-core.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, purpose in _WITH_SETTINGS.items():
        command = commands.add_parser(
            name, help=purpose, epilog=describe_settings(), formatter_class=argparse.RawDescriptionHelpFormatter
        )
        command.add_argument("overrides", nargs="*", metavar="key=value", help="+experiment=NAME, and those below")
        command.add_argument("--config-dir", metavar="DIR", help="a folder with your own experiment/NAME.yaml")
    plan = commands.choices["plan"]
    plan.add_argument("--gpus", type=_count, default=8, metavar="N", help="in the whole job (8)")
    plan.add_argument("--gpu-memory", type=_gib, default="80", metavar="GIB", help="of one GPU (80)")
    plan.add_argument("--gpus-per-node", type=_count, default=8, metavar="N", help="(8)")
    plan.add_argument("--host-memory", type=_gib, default=math.inf, metavar="GIB", help="of one node (no limit)")
    export = commands.add_parser("export", help="write a checkpoint's model as a Hugging Face folder")
    export.add_argument("checkpoint", help="a run's checkpoints/step_N; or the run's folder, for its newest")
    export.add_argument("folder", help="a new folder for the model")
    export.add_argument("--best", action="store_true", help="take the run's best by validation")
    export.add_argument("--role", choices=("actor", "critic"), default="actor")
    doctor = commands.add_parser("doctor", help="check the installation, the ranks and the fast paths")
    doctor.add_argument("--dtype", choices=DTYPES, default="auto")
    arguments, later = parser.parse_known_args(argv)  # overrides may stand on both sides of a flag
    _set_up_output(int(os.environ.get("RANK", 0)))
    try:
        if arguments.command == "export":
            _export(parser.parse_args(argv))
        elif arguments.command == "doctor":
            _doctor(parser.parse_args(argv).dtype)
        elif arguments.command == "plan":
            _plan(arguments, arguments.overrides + later)
        else:
            _run(arguments.command, arguments.overrides + later, arguments.config_dir)
    except UserError as error:
        _fail(error)


def _run(command: str, overrides: list[str], config_dir: str | None) -> None:
    """Imports come as late as they can, so that a mistyped key is refused without waiting for Megatron."""
    from megarlhf.config.load import load_config
    from megarlhf.monitoring.watchdog import Watchdog
    from megarlhf.parallel.activity import activity
    from megarlhf.parallel.world import world

    config = world().together(lambda: load_config(overrides, config_dir))
    if command == "train":
        with Watchdog(config.trainer.timeout):
            with activity.unhurried():
                from megarlhf.trainers.run import train

                world().gather(None)
            train(config)
    else:
        from megarlhf.trainers.check_data import check_data

        check_data(config, guess_task=not any(re.match(r"\+*(task|experiment)=", given) for given in overrides))


def _plan(arguments: argparse.Namespace, overrides: list[str]) -> None:
    from megarlhf.config.load import load_config

    config = load_config(overrides, arguments.config_dir, needs_data=False)

    from megarlhf.planning.plan import Machine
    from megarlhf.planning.report import print_plan

    per_node = min(arguments.gpus_per_node, arguments.gpus)
    print_plan(config, Machine(arguments.gpus, per_node, arguments.gpu_memory, arguments.host_memory))


def _count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= _MOST_GPUS:
        raise argparse.ArgumentTypeError(f"give a whole number from 1 to {_MOST_GPUS}")
    return int(text)


def _gib(text: str) -> int:
    """In bytes."""
    if not (found := re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?(?:gi?b?)?", text, re.IGNORECASE)) or not float(found[1]):
        raise argparse.ArgumentTypeError("give a number of GiB, such as 80")
    return int(float(found[1]) * 2**30)


def _export(arguments: argparse.Namespace) -> None:
    from megarlhf.trainers.export import export_checkpoint

    export_checkpoint(arguments.checkpoint, arguments.folder, arguments.role, arguments.best)


def _doctor(dtype: str) -> None:
    from megarlhf.monitoring.watchdog import Watchdog
    from megarlhf.trainers.doctor import doctor

    with Watchdog(timeout=600):
        well = doctor(dtype)
    sys.exit(0 if well else 1)


def _fail(error: UserError) -> NoReturn:
    """Say why, once. torchrun adds a report on every rank that fails, so bad input fails only one on each node."""
    import torch.distributed as dist

    from megarlhf.monitoring.failures import when
    from megarlhf.parallel.activity import START, activity
    from megarlhf.parallel.world import world

    shared, first_on_node = isinstance(error, SharedError), not int(os.environ.get("LOCAL_RANK", 0))
    under_way = activity.phase != START
    if not shared or (dist.get_rank() == 0 if dist.is_initialized() else first_on_node):
        moment = f"{when(activity.step, activity.phase)}: " * under_way
        print(f"megarlhf: error: {moment}{error}", file=sys.stderr, flush=True)
    if shared and dist.is_initialized():
        world().gather(None)  # torchrun ends all ranks when one fails, so none may exit before the message is out
    sys.exit(2 if first_on_node or under_way or not shared else 0)


def _set_up_output(rank: int) -> None:
    """Rank 0 speaks for the job, and other libraries keep to errors unless their own variables say otherwise."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("megarlhf: %(message)s"))
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.ERROR if rank else logging.INFO)
