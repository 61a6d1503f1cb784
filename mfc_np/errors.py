"""The one exception that the package raises on purpose."""


class MfcError(Exception):
    """An error that the user can fix. Its message names the file or setting and the cause."""


def describe_error(error: BaseException) -> str:
    """The first line of another library's exception message, without the errno."""
    text = (error.strerror if isinstance(error, OSError) else None) or str(error).strip() or type(error).__name__
    return text.splitlines()[0]
