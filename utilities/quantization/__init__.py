"""Quantized weights: the one form that they all take here, and the ways into it.

formats.py   `WeightFormat` and `QuantizedTensor`, which every back end multiplies by
rounding.py  from floating point, at some loss
grouping.py  from the levels and scales that GPTQ, AWQ, compressed-tensors and ModelOpt store, at none
ggml.py      from GGUF's blocks, at none
portion.py   the part of a matrix that one rank holds, and so converts
converter.py those ways behind one object, which has a native twin
"""
