"""What tokenkeep costs, beside its peers. Linux only."""
