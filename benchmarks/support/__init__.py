"""What several benchmarks share. They start servers with the launchers in tests/support, as the tests do."""
