"""The exception for errors that the user can correct."""


class SrcmtmError(Exception):
    """Invalid input, an invalid setting or a run that cannot continue. The message says why."""
