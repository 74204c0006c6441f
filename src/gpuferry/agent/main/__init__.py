"""The agent's entry points, and the calls that it answers."""
