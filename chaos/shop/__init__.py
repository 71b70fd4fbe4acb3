"""The app of a chaos run, written twice: on this library, and on hardened plain Celery."""
