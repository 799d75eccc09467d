schedules:
  default: &plain
    type: CPU
    backup_type: cpu
    engine: onnxruntime
    num_threads: 1
    lanes: 2
    cpu_bind_mode: 0
    reserved_cores: 0
    mode: 4
    backend_config: {precision: high, power: low, memory: low, device_id: 0}
  features:
    <<: *plain
    save_tensors: [hidden]
  split:
    delegates: [{engine: openvino, ops: [Gemm, Relu], min_nodes: 2, type: cpu}]
batching: {enabled: auto, max_batch_size: 32, padding: false}
verification: {tolerance: 1e-4}
