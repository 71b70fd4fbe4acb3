"""Parsing and printing for the commands."""
