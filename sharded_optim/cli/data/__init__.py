"""The data of `train`, on its way from a name to a batch.

`sources` finds the files, `records` parses them, `examples` tells text from conversations,
`tokenizing` encodes both, `cache` keeps the tokens on disk, and `corpus` cuts them into sequences.
"""
