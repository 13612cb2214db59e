"""The command that checks, tunes and measures a GPU: python -m benchmarks.gpu.bringup."""
