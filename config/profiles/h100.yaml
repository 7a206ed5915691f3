# Saved from the card by `dnnwrap doctor --save-profile`, less the versions and the choices there.
format: 1
device: cuda
name: NVIDIA H100 80GB HBM3
gpu:
  capability: [9, 0]
  memory: 85017493504
  multiprocessors: 132
  shared_memory: 232448
  cudnn: '{"cudaDeviceId": 0, "deviceName": "NVIDIA H100 80GB HBM3", "deviceVer": 900, "driverVer": 13000, "isTccDriver": 0, "l2CacheSize": 52428800, "maxBlockSize": [1024, 1024, 64], "maxCtasPerSM": 32, "maxGridSize": [2147483647, 65535, 65535], "maxRegistersPerSM": 65536, "maxSharedMemoryPerBlock": 49152, "maxSharedMemoryPerBlockOptin": 232448, "maxThreadsPerBlock": 1024, "maxThreadsPerSM": 2048, "memClockRateKHz": 2619000, "memoryBusWidth": 5120, "multiProcessorCount": 132, "pciDeviceId": 6, "regsPerBlock": 65536, "reservedSharedMemoryPerBlock": 1024, "smClockRateKHz": 1980000, "supportCoopLaunch": 1, "totalGlobalMem": 85017493504, "warpSize": 32}'
