"""Reading a host's GPUs, and sharing them with its other users."""
