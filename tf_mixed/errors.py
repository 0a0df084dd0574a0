"""The error that the command line prints as one line."""


class UserError(ValueError):
    """Bad input. The message names the cause and the fix."""
