"""Standalone scripts that show a fault again, and the command that runs them."""

from firesteel.reproduce.replaying import replay
from firesteel.reproduce.scripts import of_failed_compile

__all__ = ["of_failed_compile", "replay"]
