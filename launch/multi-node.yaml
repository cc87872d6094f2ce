# DDP over several machines. On each, pass --machine_rank, and the first one's address as --main_process_ip.
# --num_processes counts the ranks of all machines. Under SLURM, use `chexds submit` instead.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 2
gpu_ids: all
main_process_port: 29500
rdzv_backend: static
same_network: true
