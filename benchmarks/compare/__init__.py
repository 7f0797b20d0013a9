"""pagewarden beside other servers, on the same workloads."""
