# DeepSpeed ZeRO-1, which divides the optimizer's moments over the ranks. It needs the deepspeed extra.
# For several machines, add the flags of multi-node.yaml, --num_machines and --main_process_port.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config: {zero_stage: 1, deepspeed_multinode_launcher: standard}
num_machines: 1
num_processes: 2
main_process_port: 0
rdzv_backend: static
same_network: true
