"""Shares a host's GPUs among its users, with no administrator and no standing daemon."""
