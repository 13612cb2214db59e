"""Account for the KV cache's pages. Only their numbers live here: the back end holds the tensors.

pages.py          the pool, which counts the references to each page
prefix_cache.py   finds a full page by the hash of its tokens
manager.py        each sequence's page tables, with sliding windows and beams
hybrid.py         the same, with recurrent states
"""
