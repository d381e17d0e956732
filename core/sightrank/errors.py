"""Mistakes and faults that a user can act on. Each class owns its HTTP status."""


class SightrankError(Exception):
    """An error whose message is shown as it is, without a traceback."""

    status = 500

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class Unreadable(SightrankError):
    status = 400


class Unauthorized(SightrankError):
    status = 401


class Forbidden(SightrankError):
    status = 403


class NotFound(SightrankError):
    status = 404


class Conflict(SightrankError):
    """The workspace is in no state to do this, such as having no model yet."""

    status = 409


class TooLarge(SightrankError):
    status = 413


class UnsupportedPicture(SightrankError):
    status = 415


class Invalid(SightrankError):
    status = 422


class RateLimited(SightrankError):
    status = 429


class Unavailable(SightrankError):
    """Nothing was acknowledged, and trying again later may work."""

    status = 503
