"""The comparison with other engines, on models of a realistic size."""
