"""The soak test: a long run of mixed requests against a real server."""
