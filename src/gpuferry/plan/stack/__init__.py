"""Chooses Python, framework, CUDA and cuDNN from what a project needs and a host has."""
