# DDP on the GPUs of one machine. Pass --num_processes N for another number than two.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
gpu_ids: all
main_process_port: 0
