"""Scheduling: fusion, loop order, the order of steps and the memory plan."""
