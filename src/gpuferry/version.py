"""The version of gpuferry."""

__version__ = "0.1.0"
