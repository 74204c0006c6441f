"""A connection to the agent on a host, and file transfer over it."""
