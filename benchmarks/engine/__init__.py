"""What each way of running a model gains or costs inside the engine."""
