"""The client's one error."""


class ClientError(Exception):
    """The server refused a call, or could not be reached. In the second case, `status` and `code` are None."""

    def __init__(self, message: str, status: int | None = None, code: str | None = None) -> None:
        super().__init__(message, status, code)  # all three, so that it can be pickled
        self.message = message
        self.status = status
        self.code = code

    def __str__(self) -> str:
        if self.status is None:
            return self.message
        if self.code is None:
            return f"{self.message} ({self.status})"
        return f"{self.message} ({self.status} {self.code})"
