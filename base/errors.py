"""The errors that a user's mistake raises. Anything else that escapes is a fault of ours."""


class Error(Exception):
    """Base class of every error that tracetune raises on purpose."""


class UsageError(Error):
    """An option or argument makes no sense."""


class ModelError(Error):
    """A model file cannot be read, or uses something unsupported."""


class IRError(Error):
    """A program is ill-formed or ill-typed."""


class ScheduleError(Error):
    """A schedule primitive was refused, or a trace does not replay."""


class DatabaseError(Error):
    """The tuning database cannot be opened, read or written."""


class ArtifactError(Error):
    """An artifact cannot be written, read or run on this machine."""


class InputError(Error):
    """A model was called with inputs that it cannot take."""
