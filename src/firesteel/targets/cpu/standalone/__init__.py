"""Host programs as native code, which needs neither Python nor torch. Start at `body.py`."""
