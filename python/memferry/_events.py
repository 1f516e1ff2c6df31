"""Changes in a worker's connections."""

from dataclasses import dataclass

from memferry._errors import Error
from memferry._native import Endpoint


@dataclass(frozen=True)
class Joined:
    """A connection was made, by either side."""

    peer: Endpoint


@dataclass(frozen=True)
class Left:
    """A connection has ended, for the reason in `error`, and the peer touches none of our memory."""

    peer: Endpoint
    error: Error
