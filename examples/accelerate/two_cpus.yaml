# Two CPU processes on this machine. The script must set use_cpu=True.
compute_environment: LOCAL_MACHINE
# MULTI_CPU needs MPI and otherwise starts one process. This type starts them with torchrun.
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
main_process_ip: 127.0.0.1
main_process_port: 29500
