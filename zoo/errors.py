"""The exceptions for invalid input or options."""

from zoo.utils.formatting import escape_control_characters


class ZooError(ValueError):
    """Raised for invalid data, options or files. The message names the cause and a remedy.

    Options appear in backticks, as in `data.gaps=?`. The command line prints them as flags.

    Args:
        *args: The message, as for `ValueError`. Control characters in it are escaped, except newlines.

    Example:
        >>> try:
        ...     zoo.fit("tabular", train="missing.csv", target="price")
        ... except zoo.ZooError as error:
        ...     print(error)
        missing.csv does not exist.
    """

    def __str__(self) -> str:
        return escape_control_characters(super().__str__(), keep="\n")


class CellError(ZooError):
    """Raised for an invalid value in a table."""

    row: int  # the row's index in the table or chunk that was read
    column: str
    problem: str  # the message without its location; starts with the value
