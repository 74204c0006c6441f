"""Code that the client and the agent share. It is sent to hosts, so it must run on Python 3.8."""
