"""What the client and the agent share. It is sent with the agent, so it needs only Python 3.8."""
