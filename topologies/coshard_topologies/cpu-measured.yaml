description: CPU ranks of one thread each, as measured on an AMD EPYC; the default for Coshard's sharders on CPUs
compute_device: cpu
world_size: 8
hardware:
  name: cpu-measured
  ddr_mem_bw: 12 GB/s
  intra_host_bw: 4.6 GB/s
  all_reduce_bw: 4.6 GB/s
  latency: 0.244 ms
  inter_host_bw: 1.3 GB/s
  inter_host_latency: 0.829 ms
  rates:
    lookup_id: 7.42e-06
    lookup_byte: 4.32e-09
    miss_byte: 1.55e-07
    write_byte: 7.07e-08
    update_id: {sgd: 1.12e-05, adagrad: 9.74e-06, rowwise_adagrad: 2.03e-05, adam: 1.42e-05}
    update_byte: {sgd: 7.39e-09, adagrad: 2.01e-08, rowwise_adagrad: 1.98e-08, adam: 2.86e-08}
    row_update: {sgd: 5.71e-07, adagrad: 3.87e-05, rowwise_adagrad: 3.94e-05, adam: 3.86e-05}
    row_byte: {sgd: 1.60e-07, adagrad: 1.61e-07, rowwise_adagrad: 1.69e-07, adam: 1.52e-07}
    replica_id: 9.19e-06
    replica_byte: 2.75e-08
    dense_byte: {sgd: 1.44e-07, adagrad: 1.19e-07, rowwise_adagrad: 1.62e-07, adam: 1.41e-07}
    route_id: 1.73e-06
    route_bag: 1.22e-05
    split_id: 1.61e-05
    unique_id: 3.04e-06
    gather_vector: 1.69e-05
    gather_byte: 1.03e-07
    pool_byte: 1.29e-08
    copy_byte: 1.29e-07
    gradient_byte: 1.13e-07
    step: 3.61e-01
    stack: 2.86e-01
    kernel_call: 8.13e-02
    cache_bytes: 4194304
    probe_id: 4.25e-05
    insert_id: 2.69e-04
    insert_byte: 5.69e-07
  sources:
    rates: &one_host {origin: "the mean of 2 runs of coshard_torch.calibrate on 2 ranks of a virtual machine, with Numba's kernels and shared memory", measured: true}
    ddr_mem_bw: *one_host
    intra_host_bw: *one_host
    all_reduce_bw: *one_host
    latency: *one_host
    inter_host_bw: &two_hosts {origin: "gloo over that machine's loopback, which a real network can only slow down", measured: true}
    inter_host_latency: *two_hosts
