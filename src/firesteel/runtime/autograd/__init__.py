"""Joins compiled forward and backward graphs to eager's autograd."""
