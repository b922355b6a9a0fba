"""The planner's choices of how to speculate: not at all, by lookup, or with a copy in 4 or 8 bits."""

from collections.abc import Iterator
from dataclasses import replace

from .plan import MemoryStrategy, Workload


def draft_choices(workload: Workload, strategy: MemoryStrategy) -> Iterator[MemoryStrategy]:
    """Yield the strategy with each allowed way to draft. A copy raises a weight budget that the user has not set."""
    yield strategy
    settings, budget, draft = workload.settings, strategy.weight_budget, workload.profile.draft
    tokens, is_link_slow = settings.speculative_tokens, workload.is_gpu or workload.link_rate is not None
    if budget is None or tokens == 0 or not workload.can_speculate or not (tokens or is_link_slow):
        return
    yield (drafting := replace(strategy, speculative_tokens=tokens))
    if draft is None:
        return
    for bits in draft.by_bits:
        needed = max(budget, draft.least_budget(bits))
        if needed < workload.profile.streamable.total and (needed == budget or settings.weight_budget is None):
            yield replace(drafting, weight_budget=needed, draft_bits=bits)


def with_draft_size(workload: Workload, strategy: MemoryStrategy) -> MemoryStrategy:
    """Divide the strategy's weight budget between its copy and the true weights."""
    draft, weights, budget = workload.profile.draft, workload.profile.streamable, strategy.weight_budget
    if budget is None or budget >= weights.total:
        return replace(strategy, speculative_tokens=workload.settings.speculative_tokens or 0, draft_bits=None)
    if draft is None or strategy.draft_bits is None:
        return strategy
    return replace(strategy, draft_bytes=draft.size_within(budget, strategy.draft_bits, weights))


def lacks_wanted_copy(strategy: MemoryStrategy) -> bool:
    """Tell whether the user has asked for drafts, and streamed weights have no copy. Any that fits is then taken."""
    return bool(strategy.speculative_tokens) and strategy.weight_budget is not None and strategy.draft_bits is None
