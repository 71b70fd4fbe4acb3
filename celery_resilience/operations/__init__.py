"""What the `resilience` commands do, apart from parsing and printing."""
