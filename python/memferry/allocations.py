"""Subscribing to allocation events, and reporting those of your own allocator.

Events come from memferry's own buffers, from `report` and `report_free`, and from the hooks that
`memferry run --hooks` preloads. They save queries to the CUDA driver. Correctness never depends on them.
"""

from memferry._native import Subscription, report, report_free

__all__ = ["Subscription", "report", "report_free"]
