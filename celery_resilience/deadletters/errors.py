"""What `DeadLetters` raises, besides StoreUnavailable."""


class DeadLetterError(Exception):
    """The request cannot be met. The message says why."""


class NoSuchLetter(DeadLetterError, LookupError):
    """An id matches no letter."""


class BadRequest(DeadLetterError, ValueError):
    """A filter or an option is wrong."""
