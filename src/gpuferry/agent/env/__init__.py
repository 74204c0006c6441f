"""A job's Python environment: building it with uv or micromamba, and sharing it safely."""
