"""Expected failures. Each message says what happened and what to do next."""

from typing import Literal


class QuireError(Exception):
    """A failure to report to the person without a traceback."""


class UsageError(QuireError):
    """A request that cannot be started: a bad flag, setting, target or session."""


class ToolError(QuireError):
    """A tool's failure to do its work. The message becomes the result that the model reads."""


class CostCeilingError(QuireError):
    """A request that is not sent, since the session has cost as much as it may."""


class ModelError(QuireError):
    """A failed model request. A `transient` failure may pass if the request is sent again.

    If the server refused it, `response_text` is its answer in lower case, which is never shown.
    """

    status: int | None = None
    response_text = ""

    def __init__(
        self, message: str, *, transient: bool = False, retry_after: float | None = None
    ) -> None:
        super().__init__(message)
        self.transient = transient
        self.retry_after = retry_after


class ContextOverflowError(ModelError):
    """A request too large for the window. `window` and `tokens` are the server's, if given.

    The `evidence` is the server's word, an inference from its counts, or an empty stream.
    """

    def __init__(
        self,
        message: str,
        window: int | None = None,
        tokens: int | None = None,
        *,
        output_too_large: bool = False,
        evidence: Literal["stated", "counts", "unconfirmed", "silence"] = "stated",
    ) -> None:
        super().__init__(message, transient=evidence == "silence")
        self.evidence = evidence
        self.window = window
        self.tokens = tokens
        self.output_too_large = output_too_large


def describe_error(error: BaseException) -> str:
    """Describe an error, leaving out the number of an `OSError`."""
    if not isinstance(error, OSError):
        return str(error)
    reason = error.strerror or str(error)
    return f"{error.filename}: {reason}" if error.filename else reason


def error_sentence(error: OSError | QuireError) -> str:
    """Describe an error as a sentence with a full stop, which Quire's own already have."""
    return f"{describe_error(error)}." if isinstance(error, OSError) else str(error)
