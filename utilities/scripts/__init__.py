"""The helpers that a JumpStart inference script imports. `utilities` exports their public names."""
