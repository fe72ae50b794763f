"""The data of `train`, on its way from a name to a batch.

`sources` finds the files, `records` parses them, and `examples` tells text from conversations,
which `conversations` brings into one form. `chat_template` turns those into text, `tokenizing`
encodes both kinds, `cache` keeps the tokens on disk, and `corpus` cuts them into sequences.
"""
