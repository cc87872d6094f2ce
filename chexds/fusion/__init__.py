"""Combining members into an ensemble."""
