"""Side-by-side benchmarks on real servers and workers. `python -m benchmarks --help` lists them."""
