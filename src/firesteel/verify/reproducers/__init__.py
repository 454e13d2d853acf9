"""Standalone scripts that show a fault again, with the user's data redacted. Start at `script`."""
