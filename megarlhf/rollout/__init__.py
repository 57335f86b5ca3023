"""The hybrid engine: resharding the actor, and generating from it."""
