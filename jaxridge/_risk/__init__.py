"""Exact errors, and scores from data alone, of one design."""
