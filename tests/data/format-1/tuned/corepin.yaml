# Written by `corepin tune`: onnxruntime int8, with a mean error of 0.012 on 16 held-out samples.
schedules:
  default:
    type: cpu
    engine: onnxruntime
batching:
  max_batch_size: 8
verification:
  samples: samples.npz
