"""The gRPC edge: transport, the guard around every RPC, and the RPCs themselves."""
