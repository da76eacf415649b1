"""Leave-one-domain-out sweeps: plan the cells, run those that are missing, and tabulate them."""
