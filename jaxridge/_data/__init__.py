"""What a call is given: rows, weights, the penalty, second moments and splits."""
