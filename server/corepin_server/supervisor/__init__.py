"""The half of the pool that exists once: versions, sessions, cores and worker processes."""
