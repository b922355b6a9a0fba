"""How many tokens are worth drafting. The planner uses the same sums. There are no tensors here."""

from dataclasses import dataclass

MOST_DRAFTED = 32  # An adaptive draft has at most this many tokens.
# The share of drafted tokens that are accepted at temperature 1, until a rollout has counted its own. The first two
# were measured on SmolLM2-360M. A lookup depends on the task.
ACCEPTANCE_AT_8_BITS, ACCEPTANCE_AT_4_BITS, ACCEPTANCE_OF_LOOKUP = 0.97, 0.82, 0.3
_PRIOR_TOKENS = 16  # That guess counts as this many tested tokens.
_NEARLY_BEST = 1.01
_DECAY = 0.9  # With each sweep the counts fade, so a draft that has been given up is tried again.


@dataclass(frozen=True)
class SweepCosts:
    """The times of a pass through the layers. The unit is one token's forward pass in a large batch.

    Attributes:
        read: Reading all weights once, which a batch of fewer tokens must also do.
        stream: Bringing the streamed weights across the link.
        overlaps: Whether the device computes while weights arrive.
        draft_step: A decode step of the low-bit copy, apart from its rows.
        draft_row: What each row adds to that.
        attention: What a drafted token adds by reading its row's KV cache.
        expert_share: The share of `stream` that is for experts, which are read only if a token chooses them.
        chosen_share: The share of a layer's experts that one token chooses.
    """

    read: float
    stream: float
    overlaps: bool
    draft_step: float = 0.0
    draft_row: float = 0.0
    attention: float = 0.0
    expert_share: float = 0.0
    chosen_share: float = 1.0

    def sweep(self, tokens: float) -> float:
        """Return the time of the true model for this many tokens."""
        compute, stream = max(tokens, self.read), self.stream * self.streamed_share(tokens)
        return max(compute, stream) if self.overlaps else compute + stream + self.read / 2

    def streamed_share(self, tokens: float) -> float:
        """Return the share of the streamed weights that this many tokens need."""
        return float(1 - self.expert_share * (1 - self.chosen_share) ** tokens)

    def per_token(self, rows: float, length: int, acceptance: float) -> float:
        """Return the time in which all rows gain a token, with drafts of this length."""
        drafting = length * (self.draft_step + rows * (self.draft_row + self.attention))
        return (drafting + self.sweep(rows * (length + 1))) / tokens_per_sweep(length, acceptance)


def tokens_per_sweep(length: int, acceptance: float) -> float:
    """Return the tokens that a row expects from a draft of this length. The true model always adds one."""
    return (1 - acceptance ** (length + 1)) / (1 - acceptance)


@dataclass(frozen=True)
class Speculation:
    """How an engine speculates.

    Attributes:
        tokens: The length of every draft. If None, it follows what is accepted, by `costs`.
        draft_bytes: The memory for a low-bit copy of the streamed layers. With none, drafts are looked up in the text.
        acceptance: The expected share of accepted tokens.
    """

    tokens: int | None
    draft_bytes: int = 0
    costs: SweepCosts = SweepCosts(1, 0, False)
    acceptance: float = ACCEPTANCE_OF_LOOKUP

    def expected_length(self, rows: float, acceptance: float | None = None) -> int:
        """Return the draft length that is set, or else the shortest that gives tokens about as fast as any."""
        if self.tokens is not None:
            return self.tokens
        share = acceptance or self.acceptance
        times = [self.costs.per_token(rows, length, share) for length in range(MOST_DRAFTED + 1)]
        enough = _NEARLY_BEST * min(times)
        return next(length for length, time in enumerate(times) if time <= enough)


class DraftLength:
    """Chooses each sweep's draft length in one rollout. It counts tokens and never reads a clock, so a run repeats."""

    def __init__(self, speculation: Speculation) -> None:
        self._speculation, self._accepted, self._tested = speculation, 0.0, 0.0

    def choose(self, rows: int) -> int:
        accepted = self._accepted + _PRIOR_TOKENS * self._speculation.acceptance
        return self._speculation.expected_length(rows, accepted / (self._tested + _PRIOR_TOKENS))

    def record(self, accepted: int, rejected: int) -> None:
        """Count one sweep's accepted tokens, and its rows that had one rejected."""
        self._accepted = _DECAY * self._accepted + accepted
        self._tested = _DECAY * self._tested + accepted + rejected
