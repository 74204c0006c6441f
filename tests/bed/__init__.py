"""Real servers for tests and benchmarks, on loopback. Only GPU hardware is stood in for."""
