"""What `megarlhf check-data` prints: each split's counts, problems and lengths, and its first row as it is trained."""

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import Any

import numpy as np

from megarlhf.algorithms.ranking import bradley_terry_rewards, win_matrix
from megarlhf.config.schema import Config
from megarlhf.config.tasks import Part
from megarlhf.data.examples import Example
from megarlhf.data.group import responses_of
from megarlhf.data.image_tokens import plain_ids
from megarlhf.data.response import Response
from megarlhf.data.row_formats import GSM8K_LAYOUT
from megarlhf.data.table import ExampleTable
from megarlhf.run.datasets import DataFiles, Split, describe_findings

_PERCENTILES = {"min": 0, "50%": 50, "90%": 90, "99%": 99, "max": 100}


def task_for_first_row(files: DataFiles) -> str | None:
    """Return a task that trains on the first row's responses, or None if that row is only a prompt."""
    first_row = files.first_row("data.train_files")
    if first_row is None:
        return None
    contents = first_row.contents
    if not contents.responses or contents.format_name == GSM8K_LAYOUT:  # GSM8K's answer is a ground truth
        return None
    return "offline_ppo" if first_row.labels.ordered_by else "sft"


def print_report(splits: Sequence[Split], config: Config, tokenizer: Any, task_is_guessed: bool) -> None:
    """Print the task for which the files were read, and then each split."""
    remark = ", which the first row suits. Set task to check for another." if task_is_guessed else ""
    print(f"Read for task={config.task}{remark}")
    for split in splits:
        print("\n".join(_describe_split(split, config, tokenizer)), flush=True)


def _describe_split(split: Split, config: Config, tokenizer: Any) -> Iterator[str]:
    num_rows = split.findings.rows
    num_kept = len(split.table)
    yield f"\n{split.key}: {num_rows} rows, {num_kept} kept, {num_rows - num_kept} dropped"
    for row_format, count in split.findings.formats.most_common():
        yield f"  Format: {row_format} ({count} rows)"
    for message in describe_findings(split, config):
        yield f"  {message}"
    for line in split.findings.describe_unused():
        yield f"  {line}"
    if split.findings.trained_turns:
        yield f"  In the loss: {split.findings.trained_turns} turns, {split.findings.trained_tokens} tokens"
    if num_kept:
        yield from _describe_lengths(split.table)
        yield from _describe_example(split.table[0], config, tokenizer)


def _describe_lengths(table: ExampleTable) -> Iterator[str]:
    """Yield a table of the percentiles of the prompts' and responses' lengths."""
    yield f"\n  {'Of the rows kept':<20}" + "".join(f"{name:>8}" for name in _PERCENTILES)
    values_by_name = {"Prompt tokens": table.prompt_lengths()}
    response_lengths = table.response_lengths()
    if len(response_lengths):
        values_by_name |= {"Response tokens": response_lengths, "Responses a row": table.group_sizes()}
    for name, values in values_by_name.items():
        percentiles = np.percentile(values, list(_PERCENTILES.values()), method="inverted_cdf")
        yield f"  {name:<20}" + "".join(f"{percentile:>8}" for percentile in percentiles)


def _describe_example(example: Example, config: Config, tokenizer: Any) -> Iterator[str]:
    """Yield an example's prompt and responses as decoded tokens, with each response's reward or score."""
    yield f"\n  {example.prompt.origin}, as the model reads it:"
    yield f"  Prompt, {_describe_tokens(example.group.prompt, tokenizer)}"
    rewards = None
    if example.wins:
        wins = win_matrix(len(example.texts), example.wins, example.ties)
        (rewards,) = bradley_terry_rewards([wins], config.algorithm.ranking_prior)
    for number, response in enumerate(responses_of([example.group])):
        parts = [f"Response {number}"]
        if rewards is not None:
            parts.append(f"distilled reward {rewards[number]:+.2f}")
        if example.scores:
            parts.append(f"score {example.scores[number]:g}")
        if example.truncated[number]:
            parts.append("cut")
        if config.has(Part.REWARD_MODEL):  # it has one score, and no trained tokens
            parts.append(_describe_tokens(response, tokenizer))
            yield f"  {', '.join(parts)}"
        elif response.loss_mask is None and not response.branches:
            yield f"  {', '.join(parts)}, {_describe_tokens(response, tokenizer)} (all trained)"
        else:
            yield f"  {', '.join(parts)}, {len(response)} tokens:"
            yield from _mark_trained_tokens(response, tokenizer)


def _mark_trained_tokens(response: Response, tokenizer: Any) -> Iterator[str]:
    """Yield a line for each run of a response's tokens that is trained on, and for each that is only context."""
    is_trained = [True] * len(response) if response.loss_mask is None else response.loss_mask.tolist()

    def lines(span: slice) -> Iterator[str]:
        for trained, run in groupby(zip(is_trained[span], response.tokens[span], strict=True), lambda pair: pair[0]):
            yield f"    {'trained' if trained else 'context'}, {_describe_tokens([pair[1] for pair in run], tokenizer)}"

    yield from lines(slice(response.trunk_length))
    for fork, span in response.branch_spans():
        yield f"    An earlier turn as it is served, after the prompt and the first {fork} tokens above:"
        yield from lines(span)


def _describe_tokens(ids: Any, tokenizer: Any) -> str:
    """Return the number of tokens, and their text. An image is a run of one negative id, and is shown once."""
    shown_ids = [token for previous, token in pairwise([0, *ids]) if token >= 0 or token != previous]
    text = tokenizer.decode(plain_ids(shown_ids), clean_up_tokenization_spaces=False)
    return f"{len(ids)} tokens: {text!r}"
