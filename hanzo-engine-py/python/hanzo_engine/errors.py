"""The exceptions. Each is an `EngineError`, and its message names the cause."""


class EngineError(Exception):
    """Anything that the engine raises. By itself, a fault in the engine."""


class ModelLoadError(EngineError):
    """A model's files are damaged, or are of a kind that is not supported or was not asked for."""


class ModelNotFoundError(ModelLoadError):
    """The name matches no file, folder or Hub repository that you can read."""


class DownloadError(ModelLoadError):
    """The Hub could not be reached, or a transfer broke off."""


class InvalidRequestError(EngineError, ValueError):
    """An option, a message, a tool or a grammar cannot be used."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        """The field at fault, by its name in OpenAI's API."""


class ContextLengthError(InvalidRequestError):
    """The prompt leaves no room in the context for an answer, or a text to embed or score is too long."""


class OutputError(EngineError):
    """What the model wrote does not fit the response format or the tool, usually because it was cut short."""

    def __init__(self, message: str, text: str = "") -> None:
        super().__init__(message)
        self.text = text
        """What it wrote."""


class OutOfMemoryError(EngineError, MemoryError):
    """The model or its cache does not fit in memory."""


class ClosedError(EngineError):
    """The runner was closed, or was made before a fork."""
