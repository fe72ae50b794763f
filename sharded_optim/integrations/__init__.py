"""Adapters to other training libraries. Each is imported only when it is used."""
