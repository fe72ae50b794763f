"""Update rules: their mathematics in plain torch, with no devices and no collectives."""
