"""Errors whose message is written for the user: what happened, to which thing, and what to do next."""


class KerneltuiError(Exception):
    """The work could not go on."""

    exit_status = 1


class InputError(KerneltuiError):
    """Bad usage or input."""

    exit_status = 2


def disk_is_full(error: Exception) -> bool:
    """Told by the message, because the error may have come from another process or machine."""
    return any(words in str(error) for words in ("No space left", "quota exceeded", "No usable temporary directory"))
