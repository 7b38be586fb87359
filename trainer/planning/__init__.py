"""The planner: profiles the layers and the links, and predicts each choice's time and memory."""
