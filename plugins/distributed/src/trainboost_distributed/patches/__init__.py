"""How each kind of parallelism cuts a model, and what its modules then exchange."""
