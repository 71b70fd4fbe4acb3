"""Queries and changes on dead letters. `api.DeadLetters` is the way in."""
