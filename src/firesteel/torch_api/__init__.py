"""The one door to torch's private API, so that a new torch release is a local change."""
