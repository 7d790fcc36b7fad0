"""Factor a ridge problem. Start at `choose`, and see `design` for the interface."""
