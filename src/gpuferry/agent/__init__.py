"""The part of ferry that runs on a host.

It is sent there on first contact, so it needs only Python 3.8 and imports nothing else of ours.
The client shares its vocabulary (errors, frames, trees, plans), which therefore stays portable.
"""
