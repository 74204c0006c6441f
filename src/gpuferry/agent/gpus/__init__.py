"""Reads a host's GPUs through NVML, nvidia-smi and the CUDA driver."""
