# Gives the server the host's NVIDIA GPUs. Name it after compose.yaml.
services:
  server:
    # Several GPUs talk through shared memory, of which Docker gives 64 MB.
    shm_size: 1gb
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
