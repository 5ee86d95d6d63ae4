# Two CPU trainer nodes and an S3 server.
#
#   docker compose -f docker/compose.yaml up --build
#   docker compose -f docker/compose.yaml stop node1    # it saves and leaves; node0 goes on with 2 ranks
#   docker compose -f docker/compose.yaml start node1   # back to 4
name: dist-ckpt

x-trainer: &trainer
  build:
    context: ..
    dockerfile: docker/Dockerfile
  entrypoint: [launch/elastic.sh]
  command: [s3://checkpoints/gpt, launch/train.py, --steps=5000, --save-every=100]
  depends_on: [s3]
  restart: on-failure # also covers an S3 server that is not up yet
  stop_grace_period: 40s # torchrun gives the last save 30 s
  shm_size: 1gb

x-environment: &environment
  NNODES: "1:2"
  NPROC_PER_NODE: "2"
  RDZV_ENDPOINT: node0:29400
  AWS_ENDPOINT_URL: http://s3:9000
  # The server publishes no port, so only these containers can use the credentials.
  AWS_ACCESS_KEY_ID: &user example-user
  AWS_SECRET_ACCESS_KEY: &password example-password
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"

services:
  s3:
    image: ${S3_IMAGE:-quay.io/minio/minio:RELEASE.2025-01-20T14-49-07Z}
    # MinIO takes a folder in its data folder for a bucket.
    entrypoint: [sh, -c, mkdir -p /data/checkpoints && exec minio server /data]
    environment:
      MINIO_ROOT_USER: *user
      MINIO_ROOT_PASSWORD: *password
      MINIO_UPDATE: "off"
      MINIO_BROWSER: "off"
    volumes:
      - checkpoints:/data

  node0:
    <<: *trainer
    hostname: node0
    environment:
      <<: *environment
      NODE_INDEX: "0"
      LOCAL_ADDR: node0

  node1:
    <<: *trainer
    hostname: node1
    environment:
      <<: *environment
      NODE_INDEX: "1"
      LOCAL_ADDR: node1

volumes:
  checkpoints:
