"""LoRA-Pro: pairs of factors, the moments of their products, and the step that joins them."""
