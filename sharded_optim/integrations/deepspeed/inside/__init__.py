"""Our rules, kernels and state formats inside DeepSpeed's own engine and ZeRO."""
