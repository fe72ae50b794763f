"""Any torch optimizer, with each tensor's state on one rank."""
