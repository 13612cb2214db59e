"""Choose each next token.

    types.py           `SamplingRow`, which says how to sample one row of logits, and `SampledToken`, the result
    state.py           one request's random stream, penalties and grammar, from which each `SamplingRow` is made
    host_sampler.py    applies the rows with numpy, one at a time
    device_sampler.py  applies the rows with torch, all at once
    sampler.py         what those two have in common, and the choice between them

A new sampling rule starts as a field of `utilities.types.Sampling`. Then:

- A rule that changes the logits of particular tokens, as a penalty or a ban does, goes in `SamplingState`, which
  expresses it as `LogitEdits`. If it depends on earlier tokens, it must count draft tokens among them, or else
  `SamplingState.allows_speculation` must say that it cannot.
- A rule that depends on the whole distribution, as top-p does, goes in both `host_sampler.apply_filters` and
  `DeviceSampler._sample_random`. tests/gpu/test_device_sampler.py checks that the two agree.
"""
