"""Minimise any loss over positive parameters."""
