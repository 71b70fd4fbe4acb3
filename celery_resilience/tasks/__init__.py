"""The task base classes: admit, run, settle."""
