"""Decides whether two computations agree. `testing`, `passes` and verification all ask here."""
