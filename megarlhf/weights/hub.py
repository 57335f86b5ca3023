"""Finding a model's folder, on disk or on the Hugging Face hub.

Files are asked for by name, as Transformers asks for them: a mirror may serve a repository's files and not its listing.
"""

import json
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import (
    constants,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    list_repo_tree,
    try_to_load_from_cache,
)
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
)

from megarlhf.errors import UserError, first_line
from megarlhf.parallel.activity import activity
from megarlhf.parallel.world import once_per_node
from megarlhf.weights.model_files import (
    CONFIG,
    TEMPLATE_FOLDER,
    TOKENIZER_CONFIG,
    is_relative_path,
    list_weight_files,
    model_code_files,
    named_by_tokenizer_config,
)
from megarlhf.weights.other_formats import (
    ADAPTER_CONFIG,
    PICKLED_WEIGHTS,
    refuse_file,
    refuse_known_folder,
    refuse_lfs_pointer,
    refuse_pickled_weights,
)
from megarlhf.weights.peft_files import ADAPTER_WEIGHTS

log = logging.getLogger(__name__)

_PARALLEL_DOWNLOADS = 8


class Snapshot(NamedTuple):
    """One commit of a hub model in the hub's cache."""

    name: str
    folder: str  # named after the commit
    online: bool  # whether the hub serves the model; if not, the cache is all there is


_snapshots: dict[str, Snapshot] = {}  # by name, the one whose config this process read last


def find_folder(name: str, files: Sequence[str] = (), weights: Sequence[str] = ()) -> Path:
    """Return a model's local folder. For a hub name, one rank of each node first fetches what is asked for.

    That is `config.json`, those of `files` that the model has, and the first of the `weights` files that it has, whole
    or in shards. Weights come from the commit of the previous call, even if the repository has changed since.
    A path that holds something other than a Hugging Face model is refused as what it is.
    """
    folder = Path(name).expanduser()
    if folder.is_file():
        refuse_file(folder)
    if not folder.is_dir():
        folder = _fetch_folder(name, files, weights)
    if not (folder / CONFIG).exists() or (weights and not _has_weights(folder, weights)):
        refuse_known_folder(folder)
    for single_file in weights:
        if _has_weights(folder, [single_file]):
            for file in list_weight_files(folder, single_file):
                refuse_lfs_pointer(folder / file)
            break
    return folder


def find_adapter_folder(name: str) -> Path:
    """Return a PEFT adapter's local folder. For a hub name, one rank of each node first fetches its two files."""
    folder = Path(name).expanduser()
    if folder.is_file():
        raise UserError(f"it is a file. Give the adapter's folder, which has {ADAPTER_CONFIG}.")
    return folder if folder.is_dir() else _fetch_folder(name, [ADAPTER_WEIGHTS], (), ADAPTER_CONFIG)


def _has_weights(folder: Path, single_files: Sequence[str]) -> bool:
    """Return whether a folder has any of these weight files, whole or as an index of shards."""
    return any((folder / f"{file}{suffix}").exists() for file in single_files for suffix in ("", ".index.json"))


def _fetch_folder(name: str, files: Sequence[str], weights: Sequence[str], config: str = CONFIG) -> Path:
    """Download a `config` file and what else is asked for, once per node, and return its folder in the hub's cache."""
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise UserError("no such folder. Give a Hugging Face folder, or a hub name such as Qwen/Qwen2-7B-Instruct.")

    def download() -> str:
        snapshot = _snapshots[name] if weights and name in _snapshots else _open_snapshot(name, config)
        _download(snapshot, files, weights)
        return json.dumps(snapshot)

    with activity.without_timeout():
        request = json.dumps([name, files, weights, config])
        _snapshots[name] = Snapshot(*json.loads(once_per_node(request, download)))
    return Path(_snapshots[name].folder)


def _open_snapshot(name: str, config: str) -> Snapshot:
    """Fetch a model's config from its newest commit. If the hub does not serve it, take the cached one."""
    try:
        cached = try_to_load_from_cache(name, config)
        if isinstance(cached, str) and not _is_on_hub(name, config):
            return Snapshot(name, str(Path(cached).parent), online=False)
        return Snapshot(name, str(Path(hf_hub_download(name, config)).parent), online=True)
    except Exception as error:  # the hub's client has no common base for its errors
        if config == CONFIG:
            _refuse_other_repository(name, error)
        reason = first_line(_root_cause(error))
        raise UserError(f"not a folder, and the hub did not serve it ({reason}). {_advice(error)}") from None


def _refuse_other_repository(name: str, error: Exception) -> None:
    """Refuse a repository whose config was not served because it holds something else, such as a PEFT adapter."""
    adapter = None
    with suppress(Exception):  # `error` is then all that there is to say
        is_absent = isinstance(error, EntryNotFoundError) and _http_status(error) in (403, 404)
        adapter = hf_hub_download(name, ADAPTER_CONFIG, local_files_only=not is_absent)
    if adapter:
        refuse_known_folder(Path(adapter).parent)
    if isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError):
        raise UserError(
            "the hub has no config.json under this name, so it is no Transformers model. Check the name; for GGUF or "
            "another converted format, give the model that it was converted from."
        )


def _is_on_hub(name: str, config: str) -> bool:
    """Return whether the hub can be reached, and lets this user have the model. One that is only busy counts."""
    try:
        get_hf_file_metadata(hf_hub_url(name, config), timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except Exception as error:
        if _is_busy(error):
            return True
        if not isinstance(error, OfflineModeIsEnabled):
            log.warning("The hub did not serve %s (%s), so only its cached files are used.", name, first_line(error))
        return False
    return True


def _download(snapshot: Snapshot, files: Sequence[str], weights: Sequence[str]) -> None:
    """Fetch those of `files` that a model has, and the first of `weights` that it has."""
    fetch = partial(_fetch_if_present, snapshot)
    with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
        list(pool.map(fetch, files))
        if TOKENIZER_CONFIG in files:
            list(pool.map(fetch, [*_list_templates(snapshot), *named_by_tokenizer_config(Path(snapshot.folder))]))
            _fetch_model_code(snapshot)
        for single_file in weights:
            if fetch(single_file) or fetch(f"{single_file}.index.json"):
                list(pool.map(fetch, list_weight_files(Path(snapshot.folder), single_file)))
                return
    if weights and any(_hub_has_file(snapshot, file) for file in PICKLED_WEIGHTS):
        refuse_pickled_weights()


def _fetch_model_code(snapshot: Snapshot) -> None:
    """Fetch any files of code that an export must pass on. Each may import more."""
    asked_for: set[str] = set()
    while wanted := set(model_code_files(Path(snapshot.folder))) - asked_for:
        for file in sorted(wanted):
            _fetch_if_present(snapshot, file)
        asked_for |= wanted


def _list_templates(snapshot: Snapshot) -> list[str]:
    """Return the paths of a model's named chat templates. Only the hub's listing can tell them."""
    if not snapshot.online:
        return []
    try:
        entries = list_repo_tree(snapshot.name, TEMPLATE_FOLDER, revision=Path(snapshot.folder).name)
        return [entry.path for entry in entries if entry.path.endswith(".jinja") and is_relative_path(entry.path)]
    except Exception as error:
        if _http_status(error) is None or _is_busy(error):  # else there is no such folder, or a mirror has no listings
            log.warning(
                "The hub did not list the named chat templates of %s (%s). If it has any, an export may lack some.",
                snapshot.name,
                first_line(error),
            )
        return []


def _hub_has_file(snapshot: Snapshot, file: str) -> bool:
    """Return whether the hub says that a snapshot has a file, which is not downloaded."""
    if snapshot.online:
        with suppress(Exception):
            get_hf_file_metadata(hf_hub_url(snapshot.name, file, revision=Path(snapshot.folder).name))
            return True
    return False


def _fetch_if_present(snapshot: Snapshot, file: str) -> bool:
    """Fetch one file into a snapshot's folder, and return whether the model has it."""
    folder = Path(snapshot.folder)
    is_known = try_to_load_from_cache(snapshot.name, file, revision=folder.name) is not None  # or known to be absent
    if snapshot.online and not is_known:
        try:
            hf_hub_download(snapshot.name, file, revision=folder.name)
        except Exception as error:
            # A hub that is busy, broken or gone has not said that the file is absent. Some mirrors say so with 403.
            if not isinstance(error, EntryNotFoundError) or _http_status(error) not in (403, 404):
                reason = first_line(_root_cause(error))
                raise UserError(f"{file} cannot be downloaded ({reason}). {_advice(error)}") from None
    return (folder / file).exists()


def _root_cause(error: BaseException) -> BaseException:
    """Return what went wrong on the network, which the hub's client reports as a file that is not in the cache."""
    if isinstance(error, LocalEntryNotFoundError) and error.__cause__:
        return error.__cause__
    return error


def _http_status(error: BaseException) -> int | None:
    """Return the HTTP status behind an error of the hub's client, or None if the hub did not answer."""
    return getattr(getattr(_root_cause(error), "response", None), "status_code", None)


def _is_busy(error: BaseException) -> bool:
    """Return whether the hub answered with a rate limit or a server error, which may pass."""
    status = _http_status(error)
    return status is not None and (status == 429 or status >= 500)


def _advice(error: BaseException) -> str:
    """Return the way out of an error of the hub's client."""
    if isinstance(error, GatedRepoError):
        return "Accept its terms on the hub, and log in with `hf auth login` or HF_TOKEN."
    if _is_busy(error):
        return "Try again later; or, if the model is cached, set HF_HUB_OFFLINE=1."
    if _http_status(error) is not None or isinstance(error, HFValidationError):
        return "Check the name and, for a private model, HF_TOKEN."
    if isinstance(_root_cause(error), OfflineModeIsEnabled):
        return "Check the name, and download it first or unset HF_HUB_OFFLINE."
    return "Check the name, the network and the room in the hub's cache, or give a local folder."
