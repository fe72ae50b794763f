"""The sharded-optim command."""
