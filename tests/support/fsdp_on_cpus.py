"""FSDP on CPUs. torch can do it over Gloo; Accelerate offers it only on GPUs."""

import contextlib
import os

import torch
from accelerate import DistributedType
from accelerate.state import AcceleratorState, PartialState
from torch.distributed.fsdp import _optim_utils
from torch.distributed.fsdp._flat_param import FlatParamHandle


def init_with_fsdp(state, *args, fsdp_plugin=None, _init=AcceleratorState.__init__, **kwargs):
    _init(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
    if fsdp_plugin is not None:
        state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        state.fsdp_plugin = fsdp_plugin
        state.device = PartialState().device = torch.device("cpu")  # FSDP 1 refuses cpu:0.


def use_fsdp(version, state_dict="FULL", loads_on_one_rank=False, original_parameters=True):
    """Set what `accelerate launch` would. FSDP 1 cannot load on one rank without a GPU."""
    os.environ.update(
        ACCELERATE_USE_FSDP="true",
        FSDP_VERSION=str(version),
        FSDP_AUTO_WRAP_POLICY="TRANSFORMER_BASED_WRAP",
        FSDP_RESHARD_AFTER_FORWARD="true" if version == 2 else "FULL_SHARD",
        FSDP_STATE_DICT_TYPE=f"{state_dict}_STATE_DICT",
        FSDP_CPU_RAM_EFFICIENT_LOADING=str(loads_on_one_rank),
        FSDP_SYNC_MODULE_STATES=str(loads_on_one_rank),
        FSDP_USE_ORIG_PARAMS=str(original_parameters),
    )
    AcceleratorState.__init__ = init_with_fsdp
    # FSDP 1 frees a tensor once it has "moved" it to the CPU.
    FlatParamHandle.to_cpu = lambda handle: contextlib.nullcontext()
    # It also counts on that move to copy each of Adam's moments out of one shared buffer.
    unflatten = _optim_utils._unflatten_orig_param_states
    _optim_utils._unflatten_orig_param_states = lambda *arguments: unflatten(*arguments[:-1], False)
