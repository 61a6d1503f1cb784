"""Text for messages."""


def escape_control_characters(text: str) -> str:
    """`text` with its control characters as escape sequences, so that a file name cannot control the terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def format_count(count: int, singular: str, plural: str = "") -> str:
    """For example "1 file" or "2,000 files". `plural` is for a noun that does not just add an s."""
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"
