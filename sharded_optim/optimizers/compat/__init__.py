"""Our rules under other libraries' signatures and state dicts."""
