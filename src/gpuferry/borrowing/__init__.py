"""Makes a remote GPU the TensorFlow device of a local script.

A broker holds the job and the link. The script is another process, in which `inside` runs.
"""
