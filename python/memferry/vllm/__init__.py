"""A weight-transfer engine for vLLM 0.36, chosen with `--weight-transfer-config '{"backend":"memferry"}'`.

`memferry.vllm.engine` runs in vLLM's workers, and `memferry.vllm.trainer` in the trainer's ranks.
"""

__all__ = ["register"]

_BACKEND = "memferry"


def register() -> None:
    """Makes the backend known to vLLM, which calls this in each of its processes as a general plug-in."""
    try:
        from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
    except ImportError:
        # A vLLM without weight transfer must still start.
        return
    try:
        WeightTransferEngineFactory.register_engine(_BACKEND, "memferry.vllm.engine", "MemferryEngine")
    except ValueError:
        # A plug-in may be loaded more than once.
        return
