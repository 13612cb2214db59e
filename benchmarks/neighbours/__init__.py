"""Measure what the heaviest legal requests do to a small one beside them."""
