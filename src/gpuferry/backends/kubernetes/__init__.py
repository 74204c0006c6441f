"""Kubernetes, through the user's kubectl."""
