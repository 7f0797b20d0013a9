"""What crosses the socket between the server and its worker."""
