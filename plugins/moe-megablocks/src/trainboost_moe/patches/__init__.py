"""Which experts match, their new forward, and the log of their load."""
