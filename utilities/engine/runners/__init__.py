"""Runners compute a scheduled step, to generate or to pool. Those that pad or take turns are in fallback/."""
