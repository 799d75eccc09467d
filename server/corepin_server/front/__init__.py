"""The half of the pool that lives in each front end: routing, queueing and batching."""
