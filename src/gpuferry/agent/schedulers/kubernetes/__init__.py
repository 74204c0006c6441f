"""Jobs on Kubernetes: the holder pod that keeps their folders, and the pods that run them.

Nothing here talks to the API server. The client does, and tells the holder what it has seen.
"""
