"""The one exception of the package."""


class Error(Exception):
    """A refusal or a failure. Its text is the daemon's sentence, or the library's.

    `code` says what kind it is, by the protocol's name: "invalid", "unsupported", "limit", ...
    """

    def __init__(self, message: str, code: str = "invalid") -> None:
        super().__init__(message)
        self.code = code
