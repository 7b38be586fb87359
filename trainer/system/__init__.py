"""The machine and its operating system: hardware, memory, network, signals and files."""
