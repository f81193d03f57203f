"""The programs' failures, as exceptions."""


class Error(RuntimeError):
    """The message is the program's own: where, what, and what to do."""


class UsageError(Error, ValueError):
    """A flag is unknown, missing or wrong."""


class Stopped(Error):
    """A signal or `max_run_minutes` has ended the run early. The same call resumes it."""
