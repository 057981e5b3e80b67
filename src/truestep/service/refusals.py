"""Refusals with an HTTP status of their own. Any other `UserError` is answered with 400.

The client retries 408, 409, 429 and 5xx, and shows the rest at once.
"""

from truestep.errors import UserError


class Unauthorized(UserError):
    status = 401


class NotFound(UserError):
    """Also for what belongs to another key, which must not be told from what does not exist."""

    status = 404


class Gone(UserError):
    status = 410


class TooLarge(UserError):
    status = 413


class Busy(UserError):
    status = 429
