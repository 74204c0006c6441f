"""Calls and file streams between two processes."""
