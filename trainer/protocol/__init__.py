"""What the launcher and its workers send each other. Imports no torch."""
