import corepin  # noqa: F401  (switches the engines' telemetry off before a script here imports one)
