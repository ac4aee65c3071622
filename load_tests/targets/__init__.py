"""What load is sent to. Each target streams one reply into an `Exchange`."""
