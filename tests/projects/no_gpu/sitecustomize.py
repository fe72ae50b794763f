"""All that the projects' runs replace for want of a GPU. References get the same."""

import os
import sys
from unittest import mock

project = os.environ.get("PROJECT")
if project == "llamafactory":  # It is imported for models that hear, and has no CPU build here.
    sys.modules["torchaudio"] = mock.MagicMock(__spec__=mock.Mock())
if project == "openrlhf":  # They are imported for packed samples, which the runs do not use.
    for name in ("", ".bert_padding", ".utils", ".utils.distributed"):
        sys.modules[f"flash_attn{name}"] = mock.MagicMock(__spec__=mock.Mock())

if project == "openrlhf" and "LOCAL_RANK" in os.environ:  # It names CUDA outright.
    import torch
    from torch.distributed import device_mesh

    torch.cuda.set_device = lambda _: None
    torch.cuda.synchronize = lambda: None
    torch.cuda.current_device = lambda: "cpu"
    make_mesh = device_mesh.init_device_mesh
    device_mesh.init_device_mesh = lambda _, *args, **kwargs: make_mesh("cpu", *args, **kwargs)

    if "SHARDED_OPTIM_PYTHON" not in os.environ:  # Real DeepSpeed would compile for minutes.
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.ops.adam.FusedAdam = deepspeed.runtime.engine.FusedAdam = (
            lambda params, adam_w_mode, **options: torch.optim.AdamW(params, **options)
        )
        deepspeed.runtime.engine.is_zero_supported_optimizer = lambda _: True
