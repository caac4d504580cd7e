"""How a failure is told to the user."""

import errno

from .. import UserError

_OTHER_PLACE = "choose another place (out=, cache.dir= or TMPDIR)"
_NEXT_STEPS = {
    **dict.fromkeys(
        (errno.ENOSPC, errno.EDQUOT, errno.EFBIG),
        f"Free some space there (`lidbench cache prune` empties the cache), or {_OTHER_PLACE}.",
    ),
    **dict.fromkeys(
        (errno.EROFS, errno.EACCES, errno.EPERM), f"Check its permissions, or {_OTHER_PLACE}."
    ),
}


class RunError(Exception):
    """A run failed although its input looked right. The message says where and what to try."""


def is_explained(error: BaseException) -> bool:
    """Whether `reason` says all that is of use, so that a traceback would add nothing."""
    return isinstance(error, UserError | RunError) or (
        isinstance(error, OSError) and error.errno is not None
    )


def reason(error: BaseException) -> str:
    """One line for a status table; our own messages need no type name."""
    if isinstance(error, OSError) and error.errno is not None:
        next_step = _NEXT_STEPS.get(error.errno, "Check the path and its disk.")
        fault = f"{error.filename or 'A file'}: {error.strerror}"
        return f"{fault}. {next_step} The same command then resumes."
    return str(error) if is_explained(error) else f"{type(error).__name__}: {error}"
