"""The metrics of a rollout's episodes: their turns, endings, calls, errors and time spent waiting."""

from statistics import fmean

from megarlhf.data.episode import Ending, Episode
from megarlhf.episodes.player import Rules
from megarlhf.episodes.responder import Played
from megarlhf.episodes.tool_results import ToolError
from megarlhf.rollout.engine import Rollout


def episode_metrics(played: list[Played], rollout: Rollout, rules: Rules) -> dict[str, float]:
    """Return the metrics of the episodes that a rollout has ended. A count is their total, even if that is zero."""
    episodes = [one.episode for one in played if isinstance(one.episode, Episode)]
    tallies = [one.tally for one in played if isinstance(one.episode, Episode)]
    if not episodes:
        return {}
    metrics = {
        "episodes/num_turns/mean": fmean(episode.num_turns for episode in episodes),
        "episodes/num_turns/max": max(episode.num_turns for episode in episodes),
        "episodes/sampled_tokens/mean": fmean(sum(episode.turn_lengths) for episode in episodes),
        **{f"episodes/ended/{ending}": sum(episode.ending == ending for episode in episodes) for ending in Ending},
        "perf/episode_wait_s/mean": fmean(tally.seconds_waiting for tally in tallies),
        "perf/episode_wait_s/max": max(tally.seconds_waiting for tally in tallies),
        "perf/engine_idle_s": rollout.idle_seconds,
        "perf/prefill_tokens": rollout.prefill_tokens,
    }
    if rules.tool_schemas:
        metrics["tools/calls"] = sum(tally.tool_calls for tally in tallies)
        metrics["tools/errors"] = sum(tally.tool_errors.total() for tally in tallies)
        for error in ToolError:
            metrics[f"tools/errors/{error}"] = sum(tally.tool_errors[error] for tally in tallies)
        metrics["tools/cut_results"] = sum(tally.cut_results for tally in tallies)
    if rules.settings.env:
        metrics["episodes/env_failures"] = sum(tally.env_failures for tally in tallies)
    return metrics
