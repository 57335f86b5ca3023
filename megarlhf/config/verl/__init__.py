"""Settings in verl's keys, translated into ours."""
