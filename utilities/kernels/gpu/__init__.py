"""The GPU back end: Triton kernels around cuBLAS, flash-attn for fresh prompts, and CUDA graphs for whole steps."""
