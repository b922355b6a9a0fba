"""How many tokens are worth drafting. The planner uses the same sums. There are no tensors here."""

from dataclasses import dataclass

MOST_DRAFTED = 32  # An adaptive draft has at most this many tokens.
# The share of drafted tokens that are accepted at temperature 1, until a rollout has counted its own. The first two
# were measured on SmolLM2-360M. A lookup depends on the task.
ACCEPTANCE_AT_8_BITS, ACCEPTANCE_AT_4_BITS, ACCEPTANCE_OF_LOOKUP = 0.97, 0.82, 0.3
_PRIOR_TOKENS = 16  # That guess counts as this many tested tokens.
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
    """

    read: float
    stream: float
    overlaps: bool
    draft_step: float = 0.0
    draft_row: float = 0.0

    def sweep(self, tokens: float) -> float:
        """Return the time of the true model for this many tokens."""
        compute = max(tokens, self.read)
        return max(compute, self.stream) if self.overlaps else compute + self.stream + self.read / 2

    def per_token(self, rows: float, length: int, acceptance: float) -> float:
        """Return the time in which all rows gain a token, with drafts of this length."""
        drafting = length * (self.draft_step + rows * self.draft_row)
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
        """Return the draft length that is set, or else the one that gives tokens fastest."""
        if self.tokens is not None:
            return self.tokens
        share = acceptance or self.acceptance
        return min(range(MOST_DRAFTED + 1), key=lambda length: self.costs.per_token(rows, length, share))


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
