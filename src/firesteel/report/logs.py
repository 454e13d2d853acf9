"""Logs on standard `logging`. An artifact is silent until it is named in FIRESTEEL_LOGS."""

from __future__ import annotations

import logging
from collections.abc import Callable


def log(artifact: str, text: Callable[[], str]) -> None:
    """Record `text()` under an artifact's name. The text is made only if someone listens."""
    logger = logging.getLogger(f"firesteel.{artifact}")
    if logger.isEnabledFor(logging.INFO):
        logger.info("%s", text())
