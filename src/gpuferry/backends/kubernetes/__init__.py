"""The backend for Kubernetes, which works through the user's kubectl."""
