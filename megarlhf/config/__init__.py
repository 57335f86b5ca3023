"""The typed settings: their schema, how they are read, and what is refused."""
