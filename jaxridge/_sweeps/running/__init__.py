"""Spread chunks of draws over threads and devices."""
