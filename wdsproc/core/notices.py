"""One line for the user about something that loses no sample."""

import logging


def notice(message: str) -> None:
    """Print the line on standard error, unless the calling program has set up logging of its own."""
    logging.getLogger("wdsproc").warning("wdsproc: %s", message)
