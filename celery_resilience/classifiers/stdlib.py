"""Sockets, TLS and the rest of the standard library, where most clients' errors begin."""

import errno
import socket
import ssl
from dataclasses import replace

from celery_resilience.classifiers import verdicts
from celery_resilience.classifiers.statuses import from_status
from celery_resilience.classifiers.traces import chain, raised_in
from celery_resilience.classifiers.verdicts import Table, Wrapped, named
from celery_resilience.errors import Failure, Kind

_NO_ROUTE = {
    errno.EADDRNOTAVAIL,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
    errno.ENETDOWN,
    errno.ENETRESET,
    errno.ENETUNREACH,
}
_OUT_OF_RESOURCES = {errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOSPC}
_CONNECTING = ("socket.create_connection", "ssl.do_handshake")


def os_failure(exc: OSError) -> Failure | None:
    if isinstance(exc, ssl.SSLCertVerificationError):
        return verdicts.BAD_CERTIFICATE
    if isinstance(exc, socket.gaierror):
        return verdicts.DNS_FAILED
    if isinstance(exc, ConnectionRefusedError):
        return verdicts.CONNECT_FAILED
    if isinstance(exc, TimeoutError):
        return verdicts.CONNECT_TIMEOUT if raised_in(exc, *_CONNECTING) else verdicts.TIMEOUT
    if isinstance(exc, ConnectionError | ssl.SSLError) or exc.errno in _NO_ROUTE:
        return verdicts.CONNECT_FAILED if raised_in(exc, *_CONNECTING) else verdicts.CONNECTION_LOST
    if exc.errno in _OUT_OF_RESOURCES:
        return Failure(Kind.TRANSIENT, "out_of_resources")
    return None


def socket_failure(exc: BaseException, default: Failure) -> Failure:
    """Name the socket error beneath a library's `exc`. What was applied is `default`'s to say.

    The chain can run on into an earlier call that the task was handling, so it is never proof
    that nothing was sent.
    """
    for link in chain(exc):
        if isinstance(link, OSError) and type(link).__module__ in ("builtins", "socket", "ssl"):
            failure = os_failure(link) or default
            if default.applied is False and failure.applied is None:
                return default
            return replace(failure, applied=default.applied)
    return default


TABLE: Table = {
    "builtins.OSError": os_failure,
    "builtins.BaseExceptionGroup": lambda exc: Wrapped(exc.exceptions),
    "http.client.HTTPException": verdicts.BAD_RESPONSE,
    "http.client.ImproperConnectionState": named(Kind.PROGRAMMER),
    "http.client.IncompleteRead": verdicts.CONNECTION_LOST,
    "http.client.InvalidURL": verdicts.INVALID_REQUEST,
    "subprocess.TimeoutExpired": verdicts.TIMEOUT,
    "urllib.error.HTTPError": lambda exc: from_status(exc.code, exc.headers),
    "urllib.error.ContentTooShortError": verdicts.CONNECTION_LOST,
    "urllib.error.URLError": lambda exc: Wrapped([exc.reason], whole_story=True),
}
