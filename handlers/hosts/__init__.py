"""The ways a service is reached: through DJL, the embedded server or SageMaker's toolkit, or in process."""
