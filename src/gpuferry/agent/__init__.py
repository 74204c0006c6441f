"""The part of ferry that runs on a host.

It is sent there on first contact with `core` and `runtime`, and needs only Python 3.8.
"""
