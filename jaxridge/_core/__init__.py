"""Pytrees, argument checks and compilation. Nothing here knows about ridge regression."""
