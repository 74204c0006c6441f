"""Programs that ferry runs as jobs, for a client to talk to. They need Python 3.7.

Jobs know this package as `_ferry_services`, so imports within it are relative.
"""
