"""What an operator calls, on any host: the routes that manage adapters, the management port and the metrics port."""
