"""How our processes start and talk: socket pairs and memory files, none of which has a name on any disk."""
