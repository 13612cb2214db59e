"""Users' input and output formatters."""
