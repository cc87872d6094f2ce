# Two ranks on the CPU, joined by gloo. Accelerate starts several processes only as MULTI_GPU,
# so that is the type here, with the GPUs hidden.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
gpu_ids: "-1,-1"
main_process_port: 0
