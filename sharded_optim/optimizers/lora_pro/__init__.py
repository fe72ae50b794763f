"""LoRA-Pro."""
