"""The Ising model on a periodic square lattice."""
