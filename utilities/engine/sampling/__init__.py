"""Choose each next token.

    types.py     `SamplingRow`, which says how to sample one row of logits, and `SampledToken`, the result
    state.py     one sequence's random stream and grammar, from which each `SamplingRow` is made
    edits.py     its biases, penalties and bans
    sampler.py   packs a step's rows for a sampling kernel, and reads that kernel's results

A new sampling rule starts as a field of `utilities.types.Sampling`. Then:

- A rule that changes the logits of particular tokens, as a penalty or a ban does, goes in edits.py. If it depends on
  earlier tokens, it must count draft tokens among them, or else `SamplingState.allows_speculation` must say that it
  cannot.
- A rule that depends on the whole distribution, as top-p does, is a field of `Filters`, and goes in the numpy, C++
  and Triton kernels, whose contract is kernels/sampling.py. tests/gpu/test_sampler.py checks that they agree.
"""
