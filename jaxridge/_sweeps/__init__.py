"""Errors over grids of (draw, n, p, λ)."""
