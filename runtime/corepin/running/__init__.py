"""Running a model once it is planned. The library and the daemon share all of it."""
