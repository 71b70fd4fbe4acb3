"""Runs the benchmarks, and prints their results as Markdown."""

import argparse
import math
import sys
import time
import traceback
from collections.abc import Callable

import benchmarks.scenarios  # noqa: F401
from benchmarks.report import describe_machine, note
from benchmarks.suite import SCENARIOS, Options

QUICK = Options(runs=1, size=0.05)


def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not a number above zero")
        return value

    return number


def parse() -> tuple[list[str], Options]:
    listing = "\n".join(f"  {name:18}{run.__doc__}" for name, run in SCENARIOS.items())
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog=f"scenarios:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="SCENARIO", help="all of them by default")
    add("--runs", type=positive(int), help=f"runs of each contender (default {Options.runs})")
    add("--size", type=positive(float), help="multiplies every count of jobs (default 1)")
    add("--quick", action="store_true", help="one small run, to see that everything works")
    add("--only", action="append", default=[], metavar="NAME", help="drain only this contender")
    given = parser.parse_args()
    if unknown := [name for name in given.names if name not in SCENARIOS]:
        parser.error(f"no scenario is called {unknown[0]!r}. Choose from:\n{listing}")
    base = QUICK if given.quick else Options()
    options = Options(given.runs or base.runs, given.size or base.size, tuple(given.only))
    return [name for name in SCENARIOS if name in given.names or not given.names], options


def main() -> int:
    names, options = parse()
    describe_machine()
    note(f"Medians of {options.runs} interleaved runs, with the lowest and highest in brackets.")
    failed = []
    for name in names:
        note(f"## {SCENARIOS[name].__doc__} (`{name}`)")
        start = time.monotonic()
        try:
            SCENARIOS[name](options)
        except Exception:
            traceback.print_exc()
            note("**This scenario failed.**")
            failed.append(name)
        print(f"{name} took {time.monotonic() - start:.0f} s\n", file=sys.stderr)
    if failed:
        print(f"Failed: {', '.join(failed)}", file=sys.stderr)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
