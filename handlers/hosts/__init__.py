"""The ways a service is put on the network."""
