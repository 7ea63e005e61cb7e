"""The ways in which a recording, or one operator of it, is given up."""


class Decline(Exception):  # noqa: N818 - a signal, not an error
    """This use of an operator has no native form, so PyTorch runs that operator."""


class Refusal(BaseException):
    """The call cannot be recorded soundly, so PyTorch runs all of it.

    Not an Exception, so that the recorded function's own handlers let it pass.
    """


class NeedsLoop(Refusal):
    """What cannot be recorded under `vmap` can be, if that is recorded as a loop."""


class Restart(BaseException):
    """The recording made a hopeful assumption that it has since withdrawn, and starts again."""


class Abort(BaseException):
    """A leg raised after it had begun to make its effects, so the call can only end with that."""

    def __init__(self, error: Exception) -> None:
        self.error = error
