"""`nixl.logging`."""

import logging


def get_logger(name: str) -> logging.Logger:
    """The logger `nixl.<name>`. Unlike NIXL's, this leaves the configuration of `logging` to the program."""
    return logging.getLogger("nixl").getChild(name.lstrip("_"))
