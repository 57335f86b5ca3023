"""What a row becomes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from megarlhf.data.group import Group
from megarlhf.data.images import Picture
from megarlhf.data.labels import Pairs
from megarlhf.data.messages import Content, words_of

GSM8K = "openai/gsm8k"


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    content: Content  # raw text, or the conversation that the chat template rendered
    data_source: str
    ground_truth: Any
    extra_info: Any
    origin: str  # file and row
    images: Sequence[Picture] = ()

    @property
    def text(self) -> str:
        """The words of the prompt, with no chat markers."""
        return words_of(self.content)


@dataclass(frozen=True)
class Example:
    """A prompt, with whatever responses were logged for it. Each list but the pairs has an entry for each of them."""

    prompt: Prompt
    group: Group
    references: list[str] = field(default_factory=list)  # for BLEU and ROUGE
    texts: list[str] = field(default_factory=list)
    truncated: list[bool] = field(default_factory=list)
    log_probs: list[list[float] | None] = field(default_factory=list)  # the logged ones; may lack the last token's
    scores: list[float] | None = None
    wins: Pairs = field(default_factory=list)
    ties: Pairs = field(default_factory=list)

    def best(self) -> list[int]:
        """The responses with the most wins less losses."""
        net = [0] * len(self.texts)
        for winner, loser in self.wins:
            net[winner] += 1
            net[loser] -= 1
        return [index for index, balance in enumerate(net) if balance == max(net)]

    def only_best(self) -> "Example":
        best = self.best()
        group = Group(self.group.prompt, [self.group.responses[index] for index in best])
        texts, truncated = [self.texts[index] for index in best], [self.truncated[index] for index in best]
        return Example(self.prompt, group, texts=texts, truncated=truncated)
