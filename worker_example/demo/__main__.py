"""`make demo`. Exits 1 if a check fails."""

import signal
import sys
import time
from contextlib import ExitStack

from worker_example.demo.scenes import SCENES
from worker_example.demo.stage import CheckFailed, Stage


def main() -> int:
    started = time.monotonic()
    with ExitStack() as cleanup:
        print("Starting Redis, the provider, and a worker for each bulkhead.")
        stage = Stage(cleanup)
        try:
            stage.start_workers()
            for number, scene in enumerate(SCENES, 1):
                print(f"\n{number}. {scene.__doc__}")
                scene(stage)
        except CheckFailed as failure:
            log = "\n".join(stage.workers.logs().splitlines()[-40:])
            print(f"\nThe end of the workers' log:\n{log}\n\nFAILED: {failure}", file=sys.stderr)
            return 1
    print(f"\nEvery check passed, in {time.monotonic() - started:.0f} s.")
    return 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        print("\nInterrupted. Everything that the demo started has stopped.", file=sys.stderr)
        sys.exit(130)
