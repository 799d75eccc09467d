"""What every transport and handler shares: the request, its raw tensors and its parameters."""
