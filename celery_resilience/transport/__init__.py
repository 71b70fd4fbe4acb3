"""A Redis transport for kombu that holds messages under a lease, and batches takes and acks."""

from celery_resilience.transport.connection import Connection, SentinelTransport, Transport
from celery_resilience.transport.message import JUNK_CONTENT_TYPE

__all__ = ["JUNK_CONTENT_TYPE", "Connection", "SentinelTransport", "Transport"]
