"""A remote GPU as a local script's TensorFlow device.

A broker holds the job and the link. The script is another process, in which `inside` runs.
"""
