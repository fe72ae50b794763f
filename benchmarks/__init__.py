"""Speed, memory and quality beside other optimizers. Run each module with `python -m`."""
