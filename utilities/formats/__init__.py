"""The wire formats. Each is a parser and a renderer, and registry.py lists them all.

body --parser--> ParsedRequest --engine--> tokens --outputs.py--> deltas --Renderer--> JSON records
"""
