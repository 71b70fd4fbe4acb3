"""Keeps a job's text from forging log lines, or from steering the terminal that shows them."""


def one_line(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def indented(text: str) -> str:
    """Several lines, none of which can pass for the start of a record."""
    return "  " + "\n  ".join(map(one_line, text.rstrip("\n").split("\n")))
