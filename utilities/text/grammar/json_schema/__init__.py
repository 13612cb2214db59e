"""Translate a JSON schema into a grammar that forbids only what the schema does.

llguidance has a translation of its own, but it fixes the order of properties, and knows one spelling of most strings
and numbers. A model that chooses another loses a property, or has its text changed. So we write the Lark rules here.
reader.py puts a schema into the normal form of options.py, and json_rules.py writes the rules for that.
"""
