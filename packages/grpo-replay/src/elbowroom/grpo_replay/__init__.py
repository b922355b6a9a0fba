"""GRPO for language models, with replay, within a memory budget. Start with `GRPOTrainer` and `GRPOConfig`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .config import GRPOConfig
from .errors import CheckpointWriteError, InputError, RewardError, RolloutError, ServerError
from .rollout.replay import ReplayBuffer

if TYPE_CHECKING:
    from .algorithms.advantages import compute_advantages
    from .algorithms.losses import kl_divergence, policy_loss
    from .merge.merge import merge_adapter
    from .model.forward.logprobs import chunked_logprobs
    from .trainer.strategy import AsyncGRPOTrainer, GRPOStrategy, SequenceParallelGRPOTrainer
    from .trainer.trainer import GRPOTrainer

__all__ = [
    "AsyncGRPOTrainer",
    "CheckpointWriteError",
    "GRPOConfig",
    "GRPOStrategy",
    "GRPOTrainer",
    "InputError",
    "ReplayBuffer",
    "RewardError",
    "RolloutError",
    "SequenceParallelGRPOTrainer",
    "ServerError",
    "chunked_logprobs",
    "compute_advantages",
    "kl_divergence",
    "merge_adapter",
    "policy_loss",
]

# These need torch, which takes seconds to import. The command line checks its input before that.
_LAZY_MODULES = (
    "algorithms.advantages",
    "algorithms.losses",
    "model.forward.logprobs",
    "trainer.strategy",
    "merge.merge",
)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module in _LAZY_MODULES if name in __all__ else ():
            if found := getattr(import_module(f".{module}", __name__), name, None):
                return found
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
