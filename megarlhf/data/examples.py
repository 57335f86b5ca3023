"""What a row of a data file becomes: a `Prompt`, in an `Example` with its responses."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from megarlhf.data.episode import Episode, Written
from megarlhf.data.group import Group
from megarlhf.data.images import StoredImage
from megarlhf.data.labels import Pairs
from megarlhf.data.messages import Content, words_of

GSM8K = "openai/gsm8k"


@dataclass(frozen=True)
class Prompt:
    """A tokenised prompt, with the columns of its row that a reward function reads."""

    ids: list[int]
    content: Content  # raw text, or the conversation that the chat template rendered
    data_source: str
    ground_truth: Any
    extra_info: Any
    origin: str  # file and row
    images: Sequence[StoredImage] = ()
    template_variables: dict[str, Any] = field(default_factory=dict)  # such as `tools`; the chat template got them

    @property
    def text(self) -> str:
        """The words of the prompt, with no chat markers."""
        return words_of(self.content)


@dataclass(frozen=True)
class Example:
    """A prompt with its logged or sampled responses. `group` is what the models see, and the rest is for the host."""

    prompt: Prompt
    group: Group
    references: list[str] = field(default_factory=list)  # for BLEU and ROUGE
    texts: Sequence[str] = field(default_factory=list)  # of each response
    truncated: list[bool] = field(default_factory=list)  # whether each response was cut at the length limit
    scores: list[float] | None = None  # of each response, as logged
    wins: Pairs = field(default_factory=list)  # (winner, loser), as indices of responses
    ties: Pairs = field(default_factory=list)
    episodes: list[Episode] = field(default_factory=list)  # of each response, if they were sampled as episodes

    @property
    def written(self) -> Sequence[Written]:
        """Each response as an episode if it is one, and else as its text."""
        return self.episodes or self.texts

    def best(self) -> list[int]:
        """Return the indices of the responses with the most wins less losses."""
        net_wins = [0] * len(self.texts)
        for winner, loser in self.wins:
            net_wins[winner] += 1
            net_wins[loser] -= 1
        return [index for index, wins in enumerate(net_wins) if wins == max(net_wins)]

    def only(self, indices: Sequence[int]) -> "Example":
        """Return the prompt with only some of its responses, and without the preferences between them."""
        return Example(
            self.prompt,
            Group(self.group.prompt, [self.group.responses[index] for index in indices]),
            texts=[self.texts[index] for index in indices],
            truncated=[self.truncated[index] for index in indices],
            episodes=[self.episodes[index] for index in indices] if self.episodes else [],
        )

    def only_best(self) -> "Example":
        """Return the prompt with only its best responses."""
        return self.only(self.best())
