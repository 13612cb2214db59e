"""Shorten the start of each Python process that a test runs. Python imports this if it is on PYTHONPATH.

A third of the time that importing torch and transformers takes goes to collections that find no garbage.
"""

import gc

gc.set_threshold(50_000)  # as our servers set it once their model is loaded
