"""The one exception that Duplex raises on purpose."""


class DuplexError(Exception):
    """Something that the caller can act on.

    `code` is stable and meant for programs. `message` is one line for people.
    `retry_after` is the number of seconds to wait when a server is full, and otherwise None.
    """

    def __init__(self, code: str, message: str, retry_after: float | None = None) -> None:
        super().__init__(code, message, retry_after)
        self.code = code
        self.message = message
        self.retry_after = retry_after

    def __str__(self) -> str:
        return self.message


class ServerFailure(DuplexError):
    """Of a backend's server. Callers see the message. The server's own words, in `detail`, may echo a caller's."""

    def __init__(self, code: str, message: str, status: int, detail: str, is_down: bool, retried: bool) -> None:
        super().__init__(code, message)
        self.status, self.detail, self.is_down, self.retried = status, detail, is_down, retried


def call_failed(call_id: str) -> DuplexError:
    """For a fault of ours, once it has been logged."""
    return DuplexError("internal_error", f"Session {call_id} failed. The engine's log says why.")


def needs_engine(error: ModuleNotFoundError) -> DuplexError:
    """The `duplex-client` package has all of our code, and none of the libraries that a model needs."""
    message = f"This needs {error.name}, which comes with the engine: pip install '.[cascade]' in Duplex's folder."
    return DuplexError("missing_dependency", message)
