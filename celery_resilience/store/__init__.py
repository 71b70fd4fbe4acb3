"""All state in Redis."""
