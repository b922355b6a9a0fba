"""The async and the sequence-parallel trainer, and choosing among the three."""

from ..config.validation import ASYNC_AND_SEQUENCE
from ..errors import InputError
from .trainer import GRPOTrainer


class AsyncGRPOTrainer(GRPOTrainer):
    """A `GRPOTrainer` that samples and scores later batches on a thread while it trains.

    It takes the same arguments. Groups from an older policy get importance weights, and those that are more than
    `max_staleness` steps old are dropped.
    """

    _mode = "async_grpo"


class SequenceParallelGRPOTrainer(GRPOTrainer):
    """A `GRPOTrainer` that splits each sequence among `sequence_parallel_size` ranks, to divide its activations.

    It takes the same arguments. Start it with torchrun.
    """

    _mode = "sequence_parallel"


class GRPOStrategy:
    """Chooses a trainer class from the options, as axolotl's class of this name does."""

    @staticmethod
    def get_trainer_class(sequence_parallel: bool = False, async_grpo: bool = False) -> type[GRPOTrainer]:
        """Choose the trainer class for a run.

        Args:
            sequence_parallel: Whether to split each sequence among ranks.
            async_grpo: Whether to sample on a thread while training.

        Returns:
            `SequenceParallelGRPOTrainer`, `AsyncGRPOTrainer`, or with neither option `GRPOTrainer`.

        Raises:
            InputError: Both options are set.
        """
        if sequence_parallel and async_grpo:
            raise InputError(ASYNC_AND_SEQUENCE)
        return SequenceParallelGRPOTrainer if sequence_parallel else AsyncGRPOTrainer if async_grpo else GRPOTrainer
