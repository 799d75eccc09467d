"""Triton's `config.pbtxt`."""
