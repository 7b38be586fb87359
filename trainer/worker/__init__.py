"""What runs in the launcher's child processes: the preflight check, and then each rank."""
