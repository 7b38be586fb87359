"""The replicas' axis: ranks hold copies of a weight, and sum its gradient."""
