"""What an operator does after the incident: settle each doubt with the provider, then replay.

It reads the names of the provider's effects from stdin.
"""

import json
import sys
from contextlib import suppress

from celery_resilience import DeadLetters
from celery_resilience.deadletters.errors import NoSuchLetter
from chaos.shop.ours import app


def main() -> None:
    applied = set(json.load(sys.stdin))
    letters = DeadLetters(app, by="chaos")
    for letter in list(letters.list(uncertain=True)):
        for doubt in letter.doubts:
            name = letter.args[0] + (".reserve" if doubt.step == "reserve" else "")
            with suppress(NoSuchLetter):  # closed by its duplicate's success
                letters.resolve(letter.id, applied=name in applied, step=doubt.step)
    report = letters.replay(all=True, rate="500/s")
    if report.stopped:
        sys.exit(f"the replay stopped: {report.stopped}")


if __name__ == "__main__":
    main()
