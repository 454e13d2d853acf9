"""Undoes what a failed call changed, so that it can run again as plain Python."""
