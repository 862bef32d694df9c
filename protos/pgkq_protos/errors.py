"""The exceptions that users meet."""


class PgkqError(Exception):
    """A fault that the user can mend. Its message names the cause, and needs no traceback."""


class Unscorable(Exception):
    """Raised by a reward function to pass on one episode."""


def describe(error: BaseException) -> str:
    """Return one line that names an exception from someone else's code."""
    text = " ".join(str(error).split())
    if isinstance(error, PgkqError):
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
