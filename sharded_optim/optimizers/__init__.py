"""torch's optimizer interface, and a folder for each rule."""
