"""The way of a gradient from backward to the rank that updates its weight.

At stage 2, `Reducer` takes it through these steps, and `record.py` keeps its state:

1. A hook (`hooks.py`) takes an earlier average out of `.grad`, and autograd puts ours there.
2. The pass's first gradient begins a round (`rounds.py`). A bucket is ready once all its parameters
   have a gradient, or the pass is known not to reach them. It may then wait at `launch_gates.py`.
3. The bucket leaves (`sums.py`), and `gloo.py` or `nccl.py` adds each part to its owner's fp32
   sums. For an update on the host, `away.py` holds those, and one process makes rounds too.
4. Backward ends. The other buckets leave, with zeros for what this rank lacks. One all-reduce
   (`averages.py`) completes the norms, and shows what came late or only on other ranks.
5. The script uses `.grad` (`grad_view.py`). Behind it are the sums, their norm and a factor
   (`reduced.py`). A clip or a zeroing changes only the factor.
6. `step()` votes (`agreement.py`), and the update reads the sums in place.

Stages 0 and 1 leave `.grad` as it is, and need neither 4 nor 5. In one process, and where DDP or
FSDP2 averages, `unreduced.py` reads `.grad` in the step.
"""
