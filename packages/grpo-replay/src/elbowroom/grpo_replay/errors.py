"""The errors that users catch."""


class InputError(ValueError):
    """An option, a model, a file or a row cannot be used. The message is complete without a traceback."""


class OptionErrors(InputError):
    """All that is wrong with a set of options. `args` has a message for each fault."""

    def __str__(self) -> str:
        if len(self.args) == 1:
            return str(self.args[0])
        return "\n- ".join([f"There are {len(self.args)} faults in the options:", *self.args])


class RewardError(ValueError):
    """A reward function raised, or did not return one finite number or None for each completion."""


class RolloutError(RuntimeError):
    """An environment could not be made or reset, or `rollout_func` raised or returned what cannot be trained on."""


class CheckpointWriteError(OSError):
    """A checkpoint could not be written. The message names the last complete one."""


class ServerError(ConnectionError):
    """A vLLM server did not answer, refused a request, or sent a reply that cannot be used.

    Args:
        message: What went wrong.
        status: The reply's HTTP status, or None if there was no usable reply.
    """

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class SignalExit(SystemExit):
    """The exit after a signal. Its type tells it from a `sys.exit()` in a reward function."""
