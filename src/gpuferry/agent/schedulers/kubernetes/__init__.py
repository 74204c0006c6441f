"""Jobs on Kubernetes: the holder pod that keeps their folders, and the pods that run them.

Only `trigger` talks to the API server. For the rest, the client tells the holder what it sees.
"""
