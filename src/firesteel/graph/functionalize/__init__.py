"""Functionalization: records a captured graph as ATen calls with no mutation."""
