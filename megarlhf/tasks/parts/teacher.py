"""The teacher of on-policy distillation: a frozen model that scores each token that the actor samples."""

from collections.abc import Sequence

from torch import Tensor

from megarlhf.algorithms.distillation import distillation_advantages
from megarlhf.config.schema import Config
from megarlhf.data.group import Group
from megarlhf.engine.roles import Actor
from megarlhf.tasks.batch import Batch
from megarlhf.tasks.parts.actor import ActorTrainer, OldPolicy
from megarlhf.tasks.parts.pending import Pending, start_forward


class Teacher:
    """Gives the teacher's log-probs, at `teacher.temperature`, and the advantages that follow from them."""

    def __init__(self, role: Actor, actor: ActorTrainer, starts_as_actor: bool, config: Config) -> None:
        self.role = role
        self._actor = actor
        self._starts_as_actor = starts_as_actor
        self._temperature = config.teacher.temperature
        self._settings = config.algorithm.distill

    @property
    def equals_actor(self) -> bool:
        """Whether the two are still the same policy. Their log-probs then differ by rounding, which is no signal."""
        return self._starts_as_actor and self._actor.role.progress.untrained

    def log_probs(self, groups: Sequence[Group]) -> Tensor:
        """Run a forward pass, and return the log-prob of each trained token."""
        return self.role.forward(groups, self.role.head(self._temperature)).double()

    def start_log_probs(self, batch: Batch, old_policy: Pending[OldPolicy]) -> Pending[Tensor]:
        """Start on the log-probs of sampled responses, and log the old policy's KL to them as `actor/teacher_kl`.

        While the teacher equals the actor there is no forward pass, and the result is the old policy's own.
        """

        def finish(computed: Tensor | None) -> Tensor:
            old_log_probs = old_policy.wait().log_probs
            assert old_log_probs is not None
            teacher_log_probs = old_log_probs if computed is None else computed
            batch.metrics["actor/teacher_kl"] = batch.share.mean(old_log_probs - teacher_log_probs)
            return teacher_log_probs

        head = self.role.head(self._temperature)
        return start_forward(self.role, head, "teacher", batch, not self.equals_actor).then(finish)

    def advantages(self, batch: Batch) -> Tensor:
        """Return each trained token's advantage, from `batch.old_log_probs` and `batch.teacher_log_probs`."""
        assert batch.old_log_probs is not None and batch.teacher_log_probs is not None
        advantages = distillation_advantages(batch.old_log_probs, batch.teacher_log_probs, self._settings)
        if self._settings.use_task_rewards:
            advantages = self._settings.coef * advantages
        batch.metrics["actor/teacher_advantage_abs"] = batch.share.mean(advantages.abs())
        return advantages
