"""Rules: pure functions from a run's curves to a finding. They need no torch and take linear time."""
