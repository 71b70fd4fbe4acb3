"""Pure functions: no Celery, no Redis, no clock."""
