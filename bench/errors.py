from .. import UserError


class RunError(Exception):
    """A run failed although its input looked right. The message says where and what to try."""


def reason(error: BaseException) -> str:
    """One line for a status table; our own messages need no type name."""
    return (
        str(error)
        if isinstance(error, UserError | RunError)
        else f"{type(error).__name__}: {error}"
    )
