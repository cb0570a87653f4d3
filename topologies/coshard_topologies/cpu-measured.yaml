description: CPU ranks of one thread each, as measured on an AMD EPYC; the default for Coshard's sharders on CPUs
compute_device: cpu
world_size: 8
hardware:
  name: cpu-measured
  ddr_mem_bw: 12 GB/s
  intra_host_bw: 1.3 GB/s
  all_reduce_bw: 1.4 GB/s
  latency: 0.36 ms
  inter_host_bw: 1 GB/s
  inter_host_latency: 0.5 ms
  rates:
    lookup_id: 2.99e-06
    lookup_byte: 2.16e-08
    miss_byte: 6.19e-08
    write_byte: 1.78e-07
    update_id: {sgd: 0.00e+00, adagrad: 4.13e-05, rowwise_adagrad: 6.07e-05, adam: 0.00e+00}
    update_byte: {sgd: 8.62e-08, adagrad: 3.58e-07, rowwise_adagrad: 0.00e+00, adam: 1.28e-07}
    row_update: {sgd: 5.03e-05, adagrad: 0.00e+00, rowwise_adagrad: 0.00e+00, adam: 1.97e-04}
    row_byte: {sgd: 2.08e-07, adagrad: 5.41e-07, rowwise_adagrad: 9.15e-07, adam: 2.27e-07}
    replica_id: 1.68e-05
    replica_byte: 0.00e+00
    dense_byte: {sgd: 7.48e-07, adagrad: 0.00e+00, rowwise_adagrad: 8.93e-09, adam: 2.26e-07}
    route_id: 0.00e+00
    route_bag: 0.00e+00
    split_id: 3.31e-05
    unique_id: 1.53e-05
    gather_vector: 1.20e-05
    gather_byte: 1.05e-07
    pool_byte: 1.31e-07
    copy_byte: 1.12e-07
    gradient_byte: 2.74e-08
    step: 3.12e+00
    kernel_call: 1.38e-01
    sort_call: 7.49e-02
    cache_bytes: 1048576
    probe_id: 1.25e-04
    insert_id: 0.00e+00
    insert_byte: 2.33e-06
  sources:
    rates: &one_host {origin: "the mean of 1 runs of coshard_torch.calibrate on 2 ranks of a virtual machine, with Numba's kernels and shared memory", measured: true}
    ddr_mem_bw: *one_host
    intra_host_bw: *one_host
    all_reduce_bw: *one_host
    latency: *one_host
    inter_host_bw: &two_hosts {origin: "gloo over that machine's loopback, which a real network can only slow down", measured: true}
    inter_host_latency: *two_hosts
