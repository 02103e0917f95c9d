# docker compose -f deploy/compose.yaml -f deploy/compose.cuda.yaml up
services:
  engine:
    build:
      args:
        DEVICE: cuda
    image: hanzo-engine:cuda
    environment: [HANZO_ENGINE_LOCAL_WORLD_SIZE]
    shm_size: 1gb
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
