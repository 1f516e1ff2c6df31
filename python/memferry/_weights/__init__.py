"""Weight sync between any two shardings.

The modules, in the order in which a sync uses them:

- `weights` has the public class. `shards` and `manifest` describe what each side holds, and `local` is
  what all plans of one `Weights` share.
- `matching` intersects the two sides' `boxes` into `copies`.
- `plan` divides those into `subplans`, one for each peer. A run is made of `steps`, one for each subplan.
- `numbering` chooses a run's version at the sender, and `versions` tracks it at the destination.
- `fan_out` (relays), `delta` (patches) and `cast_once` (replicas on this host) push in `chunks`, on the `background` thread.
- `receiver` is the destination's part of a push, and `calls` are the requests to it.
"""

from memferry._weights.plan import Plan, Run
from memferry._weights.shards import Shard
from memferry._weights.weights import Weights

__all__ = ["Plan", "Run", "Shard", "Weights"]
