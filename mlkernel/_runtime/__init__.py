"""The resources of one call: its back end, threads, memory budget and cluster."""
