"""Runs jobs under injected faults, and compares failure handling with other queues."""
