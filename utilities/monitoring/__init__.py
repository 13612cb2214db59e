"""What an operator sees: metrics, and a log line and a span for each request."""
