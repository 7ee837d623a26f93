"""Errors whose message is written for the user: what happened, to which thing, and what to do next."""


class KerneltuiError(Exception):
    """The work could not go on."""

    exit_status = 1


class InputError(KerneltuiError):
    """Bad usage or input."""

    exit_status = 2
