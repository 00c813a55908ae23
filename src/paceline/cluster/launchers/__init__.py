"""Start ranks' processes: on this host, or on a Ray cluster."""
