"""The same faults on this library, hardened Celery and Dramatiq, with no wait shortened.

Each `on_*` module declares the same tasks, and has `send`, `worker`, `pending`, `dead` and `junk`.
"""
