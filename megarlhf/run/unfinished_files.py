"""A checkpoint's `unfinished/` folder, with the groups that partial rollouts have left for the next step.

    groups.json            each group's row and step, its responses' lengths and policy versions, and its episodes
    responses.safetensors  `ids` and `log_probs` of all responses, end to end. A token of a reply has the log-prob NaN

An episode's environment is a pickle, in Base64. Only the environment's own process unpickles it.
"""

import json
from base64 import b64decode, b64encode
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from megarlhf.data.episode import Ending, Episode
from megarlhf.data.response import PolicySpan, Response
from megarlhf.data.table import ExampleTable
from megarlhf.episodes.player import SuspendedEpisode, Tally
from megarlhf.episodes.tool_results import ToolError
from megarlhf.episodes.worker_protocol import Saved
from megarlhf.episodes.workers import SavedWorkers
from megarlhf.rollout.drafts import Draft
from megarlhf.tasks.parts.partial_rollouts import GroupInProgress

_FOLDER = "unfinished"
_GROUPS_FILE = "groups.json"
_RESPONSES_FILE = "responses.safetensors"


def write_unfinished_groups(groups: list[GroupInProgress], checkpoint: Path) -> None:
    """Add the groups to a checkpoint's folder. If there are none, it gets no files."""
    if not groups:
        return
    responses = [response for group in groups for response in group.draft.responses]
    arrays = {
        name: np.concatenate([getattr(response, name) for response in responses]) for name in ("ids", "log_probs")
    }
    described = json.dumps(list(map(_group_to_json, groups)), default=lambda pickled: b64encode(pickled).decode())
    (checkpoint / _FOLDER).mkdir()
    (checkpoint / _FOLDER / _GROUPS_FILE).write_text(described + "\n", encoding="utf-8")
    (checkpoint / _FOLDER / _RESPONSES_FILE).write_bytes(safetensors.numpy.save(arrays))


def read_unfinished_groups(checkpoint: Path, train: ExampleTable) -> list[GroupInProgress]:
    """Return the groups in a checkpoint whose files have been verified."""
    folder = checkpoint / _FOLDER
    if not folder.exists():
        return []
    arrays = safetensors.numpy.load_file(folder / _RESPONSES_FILE)
    groups = []
    start = 0
    for stored in json.loads((folder / _GROUPS_FILE).read_bytes()):
        responses = []
        for length, spans in zip(stored["lengths"], stored["policy_spans"], strict=True):
            ids, log_probs = (arrays[name][start : start + length] for name in ("ids", "log_probs"))
            responses.append(Response.sampled(ids, log_probs, tuple(PolicySpan(*span) for span in spans)))
            start += length
        draft = Draft(stored["step"], stored["number"], None, responses, stored["truncated"], stored["is_unfinished"])
        episodes = list(map(_episode_from_json, stored["episodes"]))
        groups.append(GroupInProgress(stored["row"], train[stored["row"]], draft, episodes))
    return groups


def _group_to_json(group: GroupInProgress) -> dict[str, Any]:
    draft = group.draft
    return {
        "row": group.dataset_row,
        "step": draft.step,
        "number": draft.number,
        "lengths": list(map(len, draft.responses)),
        "policy_spans": [response.policy_spans for response in draft.responses],
        "truncated": draft.truncated,
        "is_unfinished": draft.is_unfinished,
        "episodes": list(map(_episode_to_json, group.episodes)),
    }


def _episode_to_json(episode: Episode | SuspendedEpisode) -> dict[str, Any]:
    if isinstance(episode, Episode):
        return vars(episode)
    return vars(episode) | {"tally": vars(episode.tally), "workers": asdict(episode.workers)}


def _episode_from_json(stored: dict[str, Any]) -> Episode | SuspendedEpisode:
    if "ending" in stored:
        return replace(Episode(**stored), ending=Ending(stored["ending"]))
    tool_errors = Counter({ToolError(error): count for error, count in stored["tally"]["tool_errors"].items()})
    tally = Tally(**stored["tally"] | {"tool_errors": tool_errors})
    tools, env = (_saved_from_json(stored["workers"][name]) for name in ("tools", "env"))
    workers = SavedWorkers(tools, env, stored["workers"]["env_failure"])
    return replace(SuspendedEpisode(**stored), tally=tally, workers=workers)


def _saved_from_json(stored: dict[str, Any] | None) -> Saved | None:
    if stored is None:
        return None
    return Saved(b64decode(stored["random_state"]), b64decode(stored["env"]) if stored["env"] else None)
