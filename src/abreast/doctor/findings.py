"""What the doctor reports."""

import contextlib
import logging
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from abreast.core.notices import logger

Status = Literal["ok", "warning", "failure"]


class Finding(NamedTuple):
    check: str
    status: Status
    """A warning would start, but less well than it could. A failure would not start."""
    detail: str
    fix: str = ""


def failure(check: str, error: Exception) -> Finding:
    """Every error of ours ends with its fix."""
    *causes, fix = re.split(r"(?<=[.?]) (?=[A-Z`])(?!Otherwise|Or )", str(error))
    return Finding(check, "failure", " ".join(causes) or fix, fix)


@contextlib.contextmanager
def notices_as(check: str, findings: list[Finding]) -> Iterator[None]:
    """The engine's notices become findings, and are not printed."""

    def take(record: logging.LogRecord) -> bool:
        fix = getattr(record, "fix", "")
        detail = record.getMessage().removesuffix(fix).strip()
        if not any(detail in finding.detail for finding in findings):
            findings.append(Finding(check, "warning" if fix else "ok", detail, fix))
        return False

    logger.filters.insert(0, take)
    try:
        yield
    finally:
        logger.removeFilter(take)
