"""Products, factorisations of plain matrices, and derivative helpers."""
