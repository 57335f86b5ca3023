"""What reading a split has found: the formats of its rows, and all that was dropped or changed."""

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from megarlhf.config.sections.data import DataConfig
from megarlhf.data.columns import list_columns

_MAX_LISTED = 3  # rows that a message names


class _Occurrence(NamedTuple):
    """One row of which something was found."""

    row_batch_index: int  # orders the occurrences that several ranks have found
    where: str  # the file and row, and any detail


class FindingKind(Enum):
    """Something that can be found in a row. Its value is the template of its message."""

    BAD_ROW = "{count} of {rows} rows in {key} cannot be read: {listed}"
    OVERLONG = (
        "{count} of {rows} prompts in {key} are over data.max_prompt_length={data.max_prompt_length}: {listed}. "
        "Raise it to {longest} to keep them all"
    )
    ALL_IDENTICAL = (
        "{count} of {rows} rows in {key} compare only responses that are identical, or become so when cut to "
        "data.max_response_length={data.max_response_length}: {listed}"
    )
    ALL_TIED = "{count} of {rows} rows in {key} prefer no response to another: {listed}"
    SINGLE_RESPONSE = (
        "{count} of {rows} rows in {key} have one response, and algorithm.adv_estimator compares several: {listed}"
    )
    MARKED_BAD = "{count} of {rows} rows in {key} have a response that is labelled as bad: {listed}"
    NO_TRAINED_TURN = (
        "{count} of {rows} rows in {key} have weight or loss flags that rule out the turns that "
        "data.train_on={data.train_on} trains: {listed}"
    )
    NO_TURN_FITS = (
        "{count} of {rows} rows in {key} reach data.max_response_length={data.max_response_length} before their first "
        "trained turn: {listed}"
    )
    TURNS_LEFT_OUT = (
        "{count} earlier turns of the assistant's in {key} are context only: {listed}. Set data.train_on=all to train "
        "on them too"
    )
    TRUNCATED_PROMPT = (
        "{count} of {rows} prompts in {key} are cut to data.max_prompt_length={data.max_prompt_length} "
        "(data.truncation={data.truncation}): {listed}"
    )
    EARLY_TURN_END = (
        "{count} turns in {key} hold a token that ends a turn, at which a served model would stop: {listed}"
    )
    TOOLS_NOT_SHOWN = (
        "{first}: the chat template writes tool calls, but not the row's tools, so the model is not told of them "
        "({count} such rows in {key}). Describe them in the system message"
    )
    PARTLY_SHOWN = (
        "{first}: the chat template leaves out a response's reasoning, or its text beside a tool call, so the reward "
        "model does not read that ({count} such responses in {key})"
    )
    SYSTEM_NOT_SHOWN = (
        "{first}: the chat template leaves out the system message once the assistant has answered, so the reward "
        "model does not read it; move its text into the user's message ({count} such responses in {key})"
    )
    TOOLS_IN_SYSTEM = (
        "{first}: the system message already lists the row's tools, so the chat template is not given them again "
        "({count} such rows in {key})"
    )
    UNREAD_VARIABLE = "{first}, so that variable has no effect ({count} such rows in {key})"
    IDENTICAL_PAIRS = "{count} pairs in {key} are identical, or become so when cut, and count as ties: {listed}"
    TRUNCATED = "{count} responses in {key} are cut to data.max_response_length={data.max_response_length}: {listed}"
    CHAT_MARKERS = (
        "{first}: the prompt already holds chat markers, and the template adds its own ({count} such rows in {key}). "
        "If the prompts are already templated, set data.apply_chat_template=false"
    )
    RAW_PROMPT = (
        "{first}: the prompt already holds chat markers or is the start of a text, so it gets no chat template "
        "({count} such rows in {key})"
    )
    PROMPT_ONLY = "{count} of {rows} rows in {key} serve as prompts only: {listed}"

    @property
    def drops_row(self) -> bool:
        """Whether a row of which this is found is left out."""
        return self in (
            FindingKind.BAD_ROW,
            FindingKind.OVERLONG,
            FindingKind.ALL_IDENTICAL,
            FindingKind.ALL_TIED,
            FindingKind.SINGLE_RESPONSE,
            FindingKind.MARKED_BAD,
            FindingKind.NO_TRAINED_TURN,
            FindingKind.NO_TURN_FITS,
        )


@dataclass
class Findings:
    """The counts and the first rows of all that reading a split has found, on one rank or merged over several."""

    rows: int = 0  # how many were read, dropped ones included
    row_batch_index: int = 0  # of the row batch that is being read
    formats: Counter[str] = field(default_factory=Counter)  # the number of rows in each format
    column_names: set[str] = field(default_factory=set)  # of those that have a value in any row
    used_columns: set[str] = field(default_factory=set)  # of those that were read in any row
    unused_fields: set[str] = field(default_factory=set)  # of messages, which neither we nor the chat template read
    trained_turns: int = 0  # in the rows that are kept
    trained_tokens: int = 0
    counts: Counter[FindingKind] = field(default_factory=Counter)
    occurrences: dict[FindingKind, list[_Occurrence]] = field(default_factory=dict)  # the first few of each kind
    longest_overlong: int = 0  # tokens in the longest prompt that was dropped
    longest_is_exact: bool = True  # false if a dropped prompt was so long that only its ends were tokenised

    def add(self, kind: FindingKind, where: str, count: int = 1) -> None:
        """Count something that was found in the row at `where`."""
        self.counts[kind] += count
        occurrences = self.occurrences.setdefault(kind, [])
        if len(occurrences) <= _MAX_LISTED:  # one more than are listed shows that there are more
            occurrences.append(_Occurrence(self.row_batch_index, where))

    def add_overlong(self, where: str, num_tokens: int, is_exact: bool) -> None:
        """Count a prompt that is over the length limit. If not `is_exact`, it has far more than `num_tokens`."""
        self.add(FindingKind.OVERLONG, where)
        self.longest_overlong = max(self.longest_overlong, num_tokens)
        self.longest_is_exact &= is_exact

    def merge(self, other: "Findings") -> None:
        """Add what another rank has found in its shard of the same split."""
        self.rows += other.rows
        self.formats += other.formats
        self.column_names |= other.column_names
        self.used_columns |= other.used_columns
        self.unused_fields |= other.unused_fields
        self.trained_turns += other.trained_turns
        self.trained_tokens += other.trained_tokens
        self.counts += other.counts
        for kind, occurrences in other.occurrences.items():
            both = self.occurrences.get(kind, []) + occurrences
            self.occurrences[kind] = sorted(both, key=lambda occurrence: occurrence.row_batch_index)
        self.longest_overlong = max(self.longest_overlong, other.longest_overlong)
        self.longest_is_exact &= other.longest_is_exact

    def describe_unused(self) -> list[str]:
        """Return a line on the columns, and one on the fields of messages, that nothing has read in any row."""
        unused = {"Columns": self.column_names - self.used_columns, "Fields of messages": self.unused_fields}
        return [f"{kind} not used: {list_columns(sorted(names))}" for kind, names in unused.items() if names]

    def messages(self, key: str, data: DataConfig) -> dict[FindingKind, str]:
        """Return a sentence, without its full stop, on each kind that occurred in the files of the setting `key`."""
        longest = self.longest_overlong if self.longest_is_exact else f"well over {self.longest_overlong}"
        messages = {}
        for kind in FindingKind:
            if kind not in self.counts:
                continue
            places = [occurrence.where.rstrip(".") for occurrence in self.occurrences[kind]]
            listed = "; ".join(places[:_MAX_LISTED])
            if len(places) > _MAX_LISTED:
                listed += "; and more"
            messages[kind] = kind.value.format(
                key=key,
                data=data,
                count=self.counts[kind],
                rows=self.rows,
                listed=listed,
                first=places[0],
                longest=longest,
            )
        return messages
