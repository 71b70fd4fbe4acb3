"""Sends one job to each named queue: python -m chaos.roll_call APP QUEUE..."""

import sys
from importlib import import_module

from chaos.producer import submit

if __name__ == "__main__":
    send = import_module(sys.argv[1]).send
    for queue in sys.argv[2:]:
        submit(lambda name: [{"id": send.apply_async([name, "/roll-call"], queue=name).id}], queue)
