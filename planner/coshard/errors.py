"""The errors that Coshard raises on purpose. Anything else is a bug."""


class CoshardError(Exception):
    """Carries a message that is fit to show a user without a traceback."""

    exit_status = 1


class InputError(CoshardError, ValueError):
    """An argument or a file is wrong. The message names the place and the remedy."""

    exit_status = 2


class NoPlanError(CoshardError):
    """The tables were not placed. `proved` tells "cannot fit" from "no plan was found".

    With `constraints_at_fault`, the tables do fit once their constraints are removed.
    """

    def __init__(self, message: str, proved: bool = False, *, constraints_at_fault: bool = False) -> None:
        super().__init__(message)
        self.proved, self.constraints_at_fault = proved, constraints_at_fault
