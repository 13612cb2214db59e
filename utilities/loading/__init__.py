"""From the options to a runner: find the checkpoint, choose a back end, and load the model into it."""
