# Two CPU containers that train as two nodes:
#   docker compose -f docker/compose.yaml up --build

x-environment: &environment
  NODES: "2"
  NPROC: "1"
  RDZV_ENDPOINT: node0:29400

x-node: &node
  build:
    context: ..
    dockerfile: docker/Dockerfile
    target: cpu
  command:
    - torchrun-elastic.sh
    - sharded-optim
    - train
    - --steps=200
    - --report-to=tensorboard
    - --output=runs/compose
  volumes:
    - runs:/home/trainer/runs
  shm_size: 1gb
  stop_grace_period: 1m

services:
  node0:
    <<: *node
    hostname: node0
    environment:
      <<: *environment
      NODE_INDEX: "0"
  node1:
    <<: *node
    hostname: node1
    environment:
      <<: *environment
      NODE_INDEX: "1"

volumes:
  runs:
