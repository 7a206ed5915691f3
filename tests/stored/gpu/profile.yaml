format: 1
device: cuda
name: NVIDIA H100 80GB HBM3
gpu:
  capability:
  - 9
  - 0
  memory: 85017493504
  multiprocessors: 132
  shared_memory: 232448
  cudnn: '{"cudaDeviceId": 0, "deviceName": "NVIDIA H100 80GB HBM3", "deviceVer": 900, "driverVer": 13000, "isTccDriver": 0, "l2CacheSize": 52428800, "maxBlockSize": [1024, 1024, 64], "maxCtasPerSM": 32, "maxGridSize": [2147483647, 65535, 65535], "maxRegistersPerSM": 65536, "maxSharedMemoryPerBlock": 49152, "maxSharedMemoryPerBlockOptin": 232448, "maxThreadsPerBlock": 1024, "maxThreadsPerSM": 2048, "memClockRateKHz": 2619000, "memoryBusWidth": 5120, "multiProcessorCount": 132, "pciDeviceId": 6, "regsPerBlock": 65536, "reservedSharedMemoryPerBlock": 1024, "smClockRateKHz": 1980000, "supportCoopLaunch": 1, "totalGlobalMem": 85017493504, "warpSize": 32}'
versions:
- cuDNN 9.19.0
- NVRTC 13.0
choices:
- '{"digest":"073ecbd304eaa52bbf2aa81b01be72a3a0d2cd366df976c29aeb92275a127eeb","about":"whisper-tiny in float16 on NVIDIA H100 80GB HBM3","identity":["NVIDIA H100 80GB HBM3","cuDNN 9.19.0","NVRTC 13.0","15cf374d3aead3a3745dc7dbbdde7012f3f4170a0f4b22f7de4751898c96eae3"],"tune":"search","trials":2,"solutions":[[[0,"alone",[["kernels","pack",false]]],[1,"alone",[["cudnn","eng4_k24=19",true]]],[2,"alone",[["kernels","fill_gaps",false]]],[3,"joined",[["kernels","tensor_gemm(pixels=64, channels=32, warp_pixels=16, warp_channels=32, stages=4, parts=1, half_sums=0)",false]]]],[[0,"alone",[["kernels","pack",false]]],[1,"alone",[["kernels","tensor_gemm(pixels=64, channels=32, warp_pixels=16, warp_channels=32, stages=4, parts=1, half_sums=0)",false]]],[2,"alone",[["kernels","fill_gaps",false]]],[3,"joined",[["kernels","tensor_gemm(pixels=64, channels=32, warp_pixels=16, warp_channels=32, stages=4, parts=1, half_sums=0)",false]]]]],"workspaces":{"80361e6f7b9e2737b19f1fbc33fc83ebac7cdde96c05ce2615a94485684793f2":[0,0,0,0],"d6e8ab481618a76c75afaa8957242400429790a30f75f17f48e886ba91406518":[]},"runners_up":[[],[]]}'
