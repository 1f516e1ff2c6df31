"""Weight sync between any two shardings.

`shards` and `manifest` describe each side, `matching` intersects them into copies, and `plan` runs those, in one `lane`
for each peer. A push also talks to the `receiver` at each peer, which keeps `versions`, relays `chunks` for `fan_out`
and applies patches for `delta`.
"""

from memferry._weights.plan import Plan, Run
from memferry._weights.shards import Shard
from memferry._weights.weights import Weights

__all__ = ["Plan", "Run", "Shard", "Weights"]
