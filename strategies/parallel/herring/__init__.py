"""An all-reduce that sends each value across the network once in each direction."""
