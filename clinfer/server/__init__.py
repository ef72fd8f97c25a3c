"""`clinfer serve`: protocols and admission. It computes nothing."""
