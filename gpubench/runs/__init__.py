"""Start and watch workers: clusters, locks, run folders, sweeps."""
