"""What the doctor reports."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, order=True)
class Finding:
    #: An error means that jobs are stranded, or can be lost, as things stand.
    level: Literal["error", "warning"]
    code: str
    problem: str
    fix: str
