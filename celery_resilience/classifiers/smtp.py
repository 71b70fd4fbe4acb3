"""smtplib. In SMTP a 4xx is temporary and a 5xx is final, and both refuse the message."""

from typing import Any

from celery_resilience.classifiers import verdicts
from celery_resilience.classifiers.verdicts import Table
from celery_resilience.errors import Failure, Kind

_LOGIN_NEEDED = {530, 534, 535, 538}


def _refusal(code: int, final: Kind) -> Failure:
    if not 400 <= code < 600:
        return verdicts.BAD_RESPONSE
    final = Kind.PROGRAMMER if code in _LOGIN_NEEDED else final
    return Failure(Kind.TRANSIENT if code < 500 else final, f"smtp_{code}", applied=False)


def _setup_refused(exc: Any) -> Failure:
    return _refusal(exc.smtp_code, Kind.PROGRAMMER)


def _recipients_refused(exc: Any) -> Failure:
    # Nobody got the message. The lowest code is a temporary one, if there is any.
    return _refusal(min((code for code, _ in exc.recipients.values()), default=550), Kind.DOMAIN)


TABLE: Table = {
    "smtplib.SMTPConnectError": _setup_refused,
    "smtplib.SMTPHeloError": _setup_refused,
    "smtplib.SMTPAuthenticationError": _setup_refused,
    "smtplib.SMTPSenderRefused": _setup_refused,
    "smtplib.SMTPRecipientsRefused": _recipients_refused,
    "smtplib.SMTPDataError": lambda exc: _refusal(exc.smtp_code, Kind.DOMAIN),
    # The base class is raised for a bad answer to QUIT, when the message has gone out.
    "smtplib.SMTPResponseException": verdicts.BAD_RESPONSE,
    "smtplib.SMTPServerDisconnected": verdicts.CONNECTION_LOST,
}
