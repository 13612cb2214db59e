"""The ways a service is reached: through DJL, the embedded server, or in process."""
