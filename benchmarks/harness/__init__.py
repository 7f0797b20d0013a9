"""What the benchmarks share: servers, workloads, models and reports."""
