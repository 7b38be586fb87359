"""What the planner, the timeline and the meters measure."""
