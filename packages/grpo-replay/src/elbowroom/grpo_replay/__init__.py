"""GRPO for language models, with replay."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .config import GRPOConfig
from .replay import ReplayBuffer

if TYPE_CHECKING:
    from .advantages import compute_advantages
    from .logprobs import chunked_logprobs
    from .losses import kl_divergence, policy_loss
    from .strategy import AsyncGRPOTrainer, GRPOStrategy, SequenceParallelGRPOTrainer
    from .trainer import GRPOTrainer

__all__ = [
    "AsyncGRPOTrainer",
    "GRPOConfig",
    "GRPOStrategy",
    "GRPOTrainer",
    "ReplayBuffer",
    "SequenceParallelGRPOTrainer",
    "chunked_logprobs",
    "compute_advantages",
    "kl_divergence",
    "policy_loss",
]

# These need torch, which takes seconds to import. The command line checks its input before that.
_LAZY_MODULES = {
    "AsyncGRPOTrainer": "strategy",
    "GRPOStrategy": "strategy",
    "GRPOTrainer": "trainer",
    "SequenceParallelGRPOTrainer": "strategy",
    "chunked_logprobs": "logprobs",
    "compute_advantages": "advantages",
    "kl_divergence": "losses",
    "policy_loss": "losses",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY_MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f".{_LAZY_MODULES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
