"""One file a task, and the set-up that they share."""
