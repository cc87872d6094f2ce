# One GPU. Precision is the config's `train.precision`, not Accelerate's.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_machines: 1
num_processes: 1
