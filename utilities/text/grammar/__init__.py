"""Constrained decoding: write grammars, compile them with llguidance, and follow them token by token."""
