"""What a job needs from Ray: shipping code, the workers' environment, placement and pinning. No verl is used here."""
