"""The `megarlhf` command: parse its arguments, and call a module of `commands/`. It may run as every rank of a job.

A module that imports PyTorch is imported only when its command runs, so that `--help` and a mistyped flag do not wait.
"""

import argparse
import math
import os
import re
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from contextlib import suppress

from megarlhf.commands.console import exit_with_error, set_up_output
from megarlhf.commands.plan import MAX_GPUS, Hardware, plan
from megarlhf.commands.settings import SettingsArguments
from megarlhf.config.reference import describe_settings
from megarlhf.config.sections.model import DTYPES
from megarlhf.errors import UserError

_FROM_VERL = "--from-verl"
_VERL_HYDRA_FLAGS = ("--config-path", "--config-name")  # in verl's scripts; the translation reads them as overrides


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command that `argv` names; by default, that of this process's command line."""
    arguments = _parse(sys.argv[1:] if argv is None else argv)
    set_up_output(int(os.environ.get("RANK", 0)))
    try:
        arguments.run(arguments)
    except UserError as error:
        exit_with_error(error)


def _parse(argv: Sequence[str]) -> Namespace:
    parser = ArgumentParser(prog="megarlhf", description="RLHF on Megatron-core.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, purpose, add_arguments, run in (
        ("train", "train a model", _add_train_arguments, _train),
        ("generate", "write a file of sampled and scored responses", _add_generate_arguments, _generate),
        ("eval", "measure a model's score and pass@k, or compare two models", _add_eval_arguments, _eval),
        ("check-data", "show how the data files would be read", _add_settings_arguments, _check_data),
        (
            "plan",
            "estimate a run's memory without its weights, and list the layouts that fit",
            _add_plan_arguments,
            _plan,
        ),
        ("export", "write a checkpoint's model as a Hugging Face folder", _add_export_arguments, _export),
        ("report", "write one HTML page on a run, or on several side by side", _add_report_arguments, _report),
        ("doctor", "check the installation, the ranks and the fast paths", _add_doctor_arguments, _doctor),
    ):
        command = commands.add_parser(name, help=purpose, formatter_class=argparse.RawDescriptionHelpFormatter)
        add_arguments(command)
        command.set_defaults(run=run)

    words = list(_join_verl_flags(argv))
    arguments, later_words = parser.parse_known_args(words)
    if "overrides" not in arguments:
        return parser.parse_args(words)
    arguments.overrides += later_words  # argparse takes only the overrides before the first flag
    unknown_flags = [word for word in later_words if word.startswith("-")]
    if unknown_flags and arguments.from_verl is None:
        commands.choices[arguments.command].error(f"unrecognized arguments: {' '.join(unknown_flags)}")
    return arguments


def _join_verl_flags(argv: Sequence[str]) -> Iterator[str]:
    """Write `--from-verl` and the Hydra flags of verl's scripts as `--flag=value`, which argparse cannot misread.

    The file after `--from-verl` is optional, so the next word may be an override instead.
    """
    words = list(argv)
    from_verl = any(word.startswith(_FROM_VERL) for word in words)
    while words:
        word = words.pop(0)
        if word == _FROM_VERL:
            file = words.pop(0) if words and _is_file_name(words[0]) else ""
            yield f"{word}={file}"
        elif from_verl and words and word in _VERL_HYDRA_FLAGS:
            yield f"{word}={words.pop(0)}"
        else:
            yield word


def _is_file_name(word: str) -> bool:
    """Return whether a word names a file, and is not `key=value`, a flag, or Hydra's `~key`."""
    return os.path.isfile(word) or not re.search(r"=|^-|^~[^/]", word)


# The settings, for `train`, `generate`, `eval`, `check-data` and `plan`


def _add_settings_arguments(command: ArgumentParser) -> None:
    command.epilog = describe_settings()
    command.add_argument("overrides", nargs="*", metavar="key=value", help="+experiment=NAME, and the settings below")
    command.add_argument("--config-dir", "-cd", metavar="DIR", help="a folder with your own experiment/NAME.yaml")
    source = command.add_mutually_exclusive_group()
    source.add_argument(
        "--config",
        action="append",
        default=[],
        metavar="FILE",
        help="a YAML file of settings, such as a run's config.yaml; later files and the overrides win",
    )
    source.add_argument(
        _FROM_VERL, nargs="?", metavar="FILE", help="read the overrides, and a YAML file, in verl's keys"
    )


def _settings(arguments: Namespace) -> SettingsArguments:
    return SettingsArguments(arguments.overrides, arguments.config, arguments.config_dir, arguments.from_verl)


# train


def _add_train_arguments(command: ArgumentParser) -> None:
    _add_settings_arguments(command)
    mode = command.add_mutually_exclusive_group()
    mode.add_argument("--multirun", "-m", action="store_true", help="train once for each combination of key=a,b,c")
    mode.add_argument("--cfg", "-c", choices=["job"], help="print the settings as YAML, and do not train")
    command.add_argument("--resolve", action="store_true", help="with --cfg, put values in place of ${…}")
    command.add_argument("--package", "-p", metavar="KEY", help="with --cfg, print only this section or setting")


def _train(arguments: Namespace) -> None:
    if arguments.cfg:
        from megarlhf.commands.show_config import show_config

        show_config(_settings(arguments), arguments.package, arguments.resolve)
    elif arguments.resolve or arguments.package:
        raise UserError("--resolve and --package change what --cfg job prints. Add that, or leave them out.")
    elif arguments.multirun:
        from megarlhf.commands.multirun import multirun

        multirun(_settings(arguments))
    else:
        from megarlhf.commands.train import train

        train(_settings(arguments))


# generate


def _add_generate_arguments(command: ArgumentParser) -> None:
    _add_settings_arguments(command)
    command.add_argument("-o", "--output", metavar="FILE", required=True, help="a new .parquet or .jsonl file")


def _generate(arguments: Namespace) -> None:
    from megarlhf.commands.generate import run_generate

    run_generate(_settings(arguments), arguments.output)


# eval


def _add_eval_arguments(command: ArgumentParser) -> None:
    _add_settings_arguments(command)
    command.add_argument("--baseline", metavar="MODEL", help="hub name or folder of a model to compare with")
    command.add_argument(
        "--pass-score", type=_finite_number, default=1.0, metavar="X", help="the least score that pass@k counts (1)"
    )


def _finite_number(text: str) -> float:
    with suppress(ValueError):
        if math.isfinite(float(text)):
            return float(text)
    raise argparse.ArgumentTypeError("give a number, such as 0.5")


def _eval(arguments: Namespace) -> None:
    from megarlhf.commands.evaluate import run_eval

    run_eval(_settings(arguments), arguments.baseline, arguments.pass_score)


# check-data


def _check_data(arguments: Namespace) -> None:
    from megarlhf.commands.check_data import run_check_data

    run_check_data(_settings(arguments))


# plan


def _add_plan_arguments(command: ArgumentParser) -> None:
    _add_settings_arguments(command)
    command.add_argument("--gpus", type=_gpu_count, metavar="N", help="in the whole job (8)")
    command.add_argument("--gpu-memory", type=_gib_in_bytes, metavar="GIB", help="of one GPU (80)")
    command.add_argument("--gpus-per-node", type=_gpu_count, metavar="N", help="(8)")
    command.add_argument("--host-memory", type=_gib_in_bytes, metavar="GIB", help="of one node (no limit)")


def _gpu_count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= MAX_GPUS:
        raise argparse.ArgumentTypeError(f"give a whole number from 1 to {MAX_GPUS}")
    return int(text)


def _gib_in_bytes(text: str) -> int:
    """Convert a size such as `80`, `23.5` or `80GB` to bytes."""
    found = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?(?:gi?b?)?", text, re.IGNORECASE)
    if found is None or float(found[1]) == 0:
        raise argparse.ArgumentTypeError("give a number of GiB, such as 80")
    return int(float(found[1]) * 2**30)


def _plan(arguments: Namespace) -> None:
    hardware = Hardware(arguments.gpus, arguments.gpus_per_node, arguments.gpu_memory, arguments.host_memory)
    plan(_settings(arguments), hardware)


# export


def _add_export_arguments(command: ArgumentParser) -> None:
    command.add_argument("checkpoint", help="a run's checkpoints/step_N; or the run's folder, for its last good one")
    command.add_argument("folder", help="where to write it; a model that is there is replaced")
    command.add_argument("--best", action="store_true", help="take the run's best by validation")
    lora = command.add_mutually_exclusive_group()
    lora.add_argument("--adapter", action="store_true", help="of a run with LoRA, write a PEFT adapter and no model")
    lora.add_argument("--base", metavar="MODEL", help="the base model of a run with LoRA, if it has moved since")
    command.add_argument("--role", choices=("actor", "critic"), default="actor")
    command.add_argument("--family", metavar="FILE", help="the run's model.family, which merging LoRA adapters needs")


def _export(arguments: Namespace) -> None:
    from megarlhf.commands.export import export_checkpoint
    from megarlhf.models.families import use_family_file

    use_family_file(arguments.family, "--family")
    export_checkpoint(
        arguments.checkpoint, arguments.folder, arguments.role, arguments.best, arguments.adapter, arguments.base
    )


# report


def _add_report_arguments(command: ArgumentParser) -> None:
    command.add_argument("runs", nargs="+", metavar="RUN", help="a run's folder")
    command.add_argument("-o", "--output", metavar="FILE", help="report.html in a lone run's folder, else in this one")


def _report(arguments: Namespace) -> None:
    from megarlhf.commands.report import report

    report(arguments.runs, arguments.output)


# doctor


def _add_doctor_arguments(command: ArgumentParser) -> None:
    command.add_argument("--dtype", choices=DTYPES, default="auto")


def _doctor(arguments: Namespace) -> None:
    from megarlhf.commands.doctor import run_doctor

    run_doctor(arguments.dtype)
