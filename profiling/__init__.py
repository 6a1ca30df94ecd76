"""The `mirgemm-profile` command: benchmarks, Nsight runs and reports. Its modules are not a public interface."""
