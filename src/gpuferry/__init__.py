"""Run a training script on a remote GPU host with one command.

The public surface is the `ferry` command. Every module in this package is private.
"""

__version__ = "0.1.0"
