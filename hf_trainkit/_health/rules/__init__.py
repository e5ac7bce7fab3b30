"""Rules: pure functions from a run's curves to a problem. They need no torch and take linear time."""
