# Shards the weights over this machine's GPUs. Set num_processes to their number.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 2
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  # Saved models then load anywhere.
  fsdp_state_dict_type: FULL_STATE_DICT
  # Set it to true if the machine's memory cannot hold a copy of the model for each GPU.
  fsdp_cpu_ram_efficient_loading: false
