"""One app per library. Each reads its `Workload`, and offers `send(number)` to producers."""
