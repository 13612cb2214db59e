"""Tool calls: their formats, their grammars, and the readers that find them in a reply."""
