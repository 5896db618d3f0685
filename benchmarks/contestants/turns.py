"""A contestant's side of the exchange: a line of JSON when ready, then one for each line that comes in."""

import json
import resource
import sys
import time


def tell(**values):
    print(json.dumps(values), flush=True)


def peak_rss_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def serve(run_turn, prepare=lambda: None, **facts):
    """The first turn warms up. Every turn must have finished its work when it returns."""
    prepare()
    run_turn()
    tell(**facts)
    for _ in sys.stdin:
        prepare()
        start = time.perf_counter()
        run_turn()
        tell(seconds=time.perf_counter() - start)
