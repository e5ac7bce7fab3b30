"""`hf-trainkit` under FSDP 2 on CPUs. torch can do it over Gloo; Accelerate offers it only on GPUs."""

import os
import sys

from accelerate import DistributedType
from accelerate.state import AcceleratorState, PartialState

from hf_trainkit._cli.main import main


def init_with_fsdp(state, *args, fsdp_plugin=None, _init=AcceleratorState.__init__, **kwargs):
    _init(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
    if fsdp_plugin is not None:
        state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        state.fsdp_plugin = fsdp_plugin


if __name__ == "__main__":
    # What `accelerate launch` makes of examples/accelerate/fsdp.yaml.
    os.environ.update(
        ACCELERATE_USE_FSDP="true",
        FSDP_VERSION="2",
        FSDP_AUTO_WRAP_POLICY="TRANSFORMER_BASED_WRAP",
        FSDP_RESHARD_AFTER_FORWARD="true",
        FSDP_STATE_DICT_TYPE="FULL_STATE_DICT",
        FSDP_CPU_RAM_EFFICIENT_LOADING="false",
    )
    AcceleratorState.__init__ = init_with_fsdp
    sys.exit(main())
