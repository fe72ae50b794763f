"""Every private name of torch that we use, and every patch of it. A torch that lacks one is
refused at import."""

from operator import attrgetter

import torch
import torch.distributed

for _path in (
    "_C._current_graph_task_id",
    "_C._current_autograd_node",
    "_C._will_engine_execute_node",
    "_C._dynamo.eval_frame.set_code_exec_strategy",
    "_C._dynamo.guards.TensorGuards",
    "_C._len_torch_dispatch_stack",
    "cpu._is_vnni_supported",
    "autograd._profiler_enabled",
    "_C._storage_Use_Count",
    "_C._swap_tensor_impl",
    "_C._set_throw_on_mutable_data_ptr",
    "nn.parallel.DistributedDataParallel._pre_forward",
    "_int_mm",
    "_scaled_mm",
    "autograd.Variable._execution_engine.queue_callback",
    "distributed.distributed_c10d._world.pg_names",
    "distributed.distributed_c10d._new_process_group_helper",
    "distributed.ProcessGroup._register_backend",
):
    try:
        attrgetter(_path)(torch)
    except AttributeError as _error:
        raise ImportError(
            f"sharded_optim needs torch.{_path}, which torch {torch.__version__} lacks"
        ) from _error
