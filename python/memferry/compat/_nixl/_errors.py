"""NIXL's exceptions, and which of them stands for each of memferry's."""

import memferry


class nixlNotPostedError(Exception):
    """The transfer has not been posted."""


class nixlInvalidParamError(Exception):
    """An argument makes no sense."""


class nixlBackendError(Exception):
    """Registering or moving the memory failed."""


class nixlNotFoundError(Exception):
    """The agent, the backend or the registered memory is unknown."""


class nixlMismatchError(Exception):
    """The metadata or the descriptors are damaged, or come from another library."""


class nixlNotAllowedError(Exception):
    """The call is not allowed in this state."""


class nixlRepostActiveError(Exception):
    """The transfer is still in progress."""


class nixlUnknownError(Exception):
    """The cause is unknown."""


class nixlNotSupportedError(Exception):
    """The stand-in lacks this call."""


class nixlRemoteDisconnectError(Exception):
    """The remote agent has gone, or was never reached."""


class nixlCancelledError(Exception):
    """The transfer was cancelled."""


class nixlNoTelemetryError(Exception):
    """The agent collects no telemetry."""


_COUNTERPARTS: dict[type[memferry.Error], type[Exception]] = {
    memferry.InvalidArgumentError: nixlInvalidParamError,
    memferry.OutOfBoundsError: nixlNotFoundError,
    memferry.InvalidKeyError: nixlNotFoundError,
    memferry.InvalidAddressError: nixlMismatchError,
    memferry.VersionMismatchError: nixlMismatchError,
    memferry.CancelledError: nixlCancelledError,
    memferry.PeerLostError: nixlRemoteDisconnectError,
    memferry.ClosedError: nixlRemoteDisconnectError,
    memferry.UnreachableError: nixlRemoteDisconnectError,
    memferry.ProtocolError: nixlRemoteDisconnectError,
}


def translate(error: memferry.Error) -> Exception:
    """NIXL's exception for this failure, with memferry's account of the cause."""
    return _COUNTERPARTS.get(type(error), nixlBackendError)(str(error))


def made_by_real_nixl(what: str) -> nixlMismatchError:
    """The refusal of something that a peer on the real library sent."""
    return nixlMismatchError(
        f"{what} from the real NIXL, but this process runs memferry's stand-in, and the two cannot talk; "
        "start every process with `memferry run --as nixl`"
    )
