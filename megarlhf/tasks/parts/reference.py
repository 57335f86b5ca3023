"""The reference policy: a frozen copy of the starting model, or `ref.model.path`."""

from collections.abc import Callable, Sequence
from functools import cached_property

from torch import Tensor

from megarlhf.data.group import Group
from megarlhf.engine.roles import Actor
from megarlhf.tasks.batch import Batch
from megarlhf.tasks.parts.actor import ActorTrainer, OldPolicy
from megarlhf.tasks.parts.pending import Pending, start_forward


class Reference:
    """Gives the reference's log-probs. Its weights load on first use, so a run that finds them cached loads none."""

    def __init__(self, load_role: Callable[[], Actor], actor: ActorTrainer) -> None:
        self._load_role = load_role
        self._actor = actor

    @cached_property
    def role(self) -> Actor:
        """The model. All ranks must ask for it at the same point, since the first use loads it."""
        return self._load_role()

    def log_probs(self, groups: Sequence[Group], temperature: float) -> Tensor:
        """Run a forward pass, and return the log-prob of each trained token, in fp32."""
        return self.role.forward(groups, self.role.head(temperature))

    def start_log_probs(self, batch: Batch, old_policy: Pending[OldPolicy]) -> Pending[Tensor | None]:
        """Start on the log-probs of sampled responses, and log the old policy's KL to them as `actor/ref_kl`.

        While the actor still equals the reference there is no forward pass, and the result is the old policy's own.
        """

        def finish(computed: Tensor | None) -> Tensor | None:
            old_log_probs = old_policy.wait().log_probs
            assert old_log_probs is not None
            ref_log_probs = old_log_probs if computed is None else computed
            batch.metrics["actor/ref_kl"] = batch.share.mean(old_log_probs - ref_log_probs)
            return ref_log_probs

        head = self.role.head(self._actor.temperature)
        return start_forward(self.role, head, "ref", batch, not self._actor.equals_reference).then(finish)


class NoReference:
    """Takes the reference's place in a run in which no KL penalty, KL loss or KL guard reads it."""

    def start_log_probs(self, batch: Batch, old_policy: Pending[OldPolicy]) -> Pending[Tensor | None]:
        """Return no log-probs."""
        return Pending.ready(None)
