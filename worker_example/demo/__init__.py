"""Runs the shop on real workers, breaks its provider, and checks what happened."""
