"""Users' input and output formatters, and LMI's way to call them."""
