"""Records a step as a graph: lazy tensors, placements and the table of rules. It sends nothing."""
