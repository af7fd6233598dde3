"""SMER (Tang et al. 2024): visit an ensemble's members one at a time, with learned weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from attacks.objectives.logits import compute_log_odds_against
from attacks.rules.base import EnsembleAccess, Rule, Step, WeightedMember
from attacks.rules.momentum import Momentum
from attacks.rules.steps import Sign, Unit
from bench.common.validation import MAX_SAMPLE_COUNT, check_integer, check_number

MIN_LOG_ODDS = -30  # Below this, the derivative of log softplus rounds to 1.


@dataclass(frozen=True)
class MemberReweighting(Rule):
    """The final momentum of an inner MI attack from x, of `rounds` steps on each member k, in
    shuffled order, with the logits w_k z_k.

    After each inner step, the image's weights w take an SGD step on -log of the cross-entropy of
    mean(w_k z_k). They start at 1, and persist across the steps of one attack.
    """

    type_id = "MemberReweighting"
    is_random = True

    inner: Rule
    rounds: int = 4
    decay: float = 1.0
    learning_rate: float = 0.02
    weight_decay: float = 0.002

    def __post_init__(self) -> None:
        check_integer("reweight rounds", self.rounds, MAX_SAMPLE_COUNT)
        check_number("reweight decay", self.decay)
        check_number("reweight learning_rate", self.learning_rate)
        check_number("reweight weight_decay", self.weight_decay)

    def update(self, x: Tensor, state: Any, step: Step) -> tuple[Tensor, Any]:
        member_count = step.ensemble.member_count if step.ensemble else 1
        weights, inner_state = state or (x.new_ones(member_count, len(x)), None)
        rule = (Unit if step.budget.norm == "l2" else Sign)(Momentum(self.inner, self.decay))
        rule_state = torch.zeros_like(x), inner_state
        for visit, index in enumerate(self._iter_members(member_count, step)):
            # `inner` reads its state at the next visit, so no visit is the last.
            visit_step = step.with_child_key("reweight", visit)._replace(
                member=WeightedMember(index, weights[index]), is_last=False
            )
            delta, rule_state = rule.update(x, rule_state, visit_step)
            if step.ensemble and self.learning_rate:
                gradient = _compute_weight_gradient(weights, x, step.ensemble)
                weights = weights - self.learning_rate * (gradient + self.weight_decay * weights)
            x = step.budget.project(x + delta, step.clean)
        momentum, inner_state = rule_state
        return momentum, (weights, inner_state)

    def _iter_members(self, member_count: int, step: Step) -> Iterator[int]:
        """All images share the order, so that a visit is one pass of one member."""
        generator = step.shared_stream.child("reweight").scalars()
        for _ in range(self.rounds):
            yield from generator.sample(range(member_count), member_count)


def _compute_weight_gradient(weights: Tensor, x: Tensor, ensemble: EnsembleAccess) -> Tensor:
    """Return the gradient of -log(cross-entropy) at `x` for the (members, N) `weights`, or of
    +log for a targeted attack.

    The cross-entropy is softplus(log odds). On a confident model it rounds to 0, so the derivative
    of its logarithm is computed separately.
    """
    logits, weights = ensemble.compute_logits(x), weights.detach().requires_grad_()
    log_odds = compute_log_odds_against((weights[..., None] * logits).mean(0), ensemble.labels)
    clamped = log_odds.detach().clamp(min=MIN_LOG_ODDS)
    slope = clamped.sigmoid() / F.softplus(clamped)
    return torch.autograd.grad(log_odds, weights, slope if ensemble.is_targeted else -slope)[0]
