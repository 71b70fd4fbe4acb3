"""Sends one job to each named queue: python -m chaos.roll_call APP QUEUE..."""

import sys
from importlib import import_module

if __name__ == "__main__":
    for queue in sys.argv[2:]:
        import_module(sys.argv[1]).send.apply_async([queue, "/roll-call"], queue=queue)
