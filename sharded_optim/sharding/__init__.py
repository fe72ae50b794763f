"""Everything that communicates."""
