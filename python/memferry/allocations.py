"""Allocation events: hearing of them, and reporting an allocator's own.

They come from memferry's own buffers, from `report` and `report_free`, and from the hooks that
`memferry run --hooks` preloads. They spare questions to the CUDA driver. Nothing depends on them.
"""

from memferry._native import Subscription, report, report_free

__all__ = ["Subscription", "report", "report_free"]
