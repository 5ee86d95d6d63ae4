# Two CPU trainer nodes and SeaweedFS as their S3 server.
#
#   docker compose -f docker/compose.yaml up --build
#   docker compose -f docker/compose.yaml stop node1    # it saves and leaves; node0 goes on with 2 ranks
#   docker compose -f docker/compose.yaml start node1   # back to 4
name: dist-ckpt

x-trainer: &trainer
  image: ${TRAINER_IMAGE:-} # an image on this machine; by default, one is built
  pull_policy: never
  build:
    context: ..
    dockerfile: docker/Dockerfile
  entrypoint: [launch/elastic.sh]
  command: [s3://checkpoints/gpt, launch/train.py, --steps=5000, --save-every=100]
  depends_on:
    bucket:
      condition: service_completed_successfully
  restart: on-failure
  stop_grace_period: 40s # torchrun gives the last save 30 s
  shm_size: 1gb

x-environment: &environment
  NNODES: "1:2"
  NPROC_PER_NODE: "2"
  RDZV_ENDPOINT: node0:29400
  AWS_ENDPOINT_URL: http://s3:8333
  # The server publishes no port, so only these containers can use the credentials.
  AWS_ACCESS_KEY_ID: &user example-user
  AWS_SECRET_ACCESS_KEY: &password example-password
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"

services:
  s3:
    image: &seaweedfs ${S3_IMAGE:-chrislusf/seaweedfs:4.18}
    entrypoint: [weed, server]
    command:
      - -dir=/data
      - -ip=127.0.0.1 # only the S3 port checks credentials, so the others stay inside the container
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port=8333
      - -s3.port.iceberg=0
      - -master.telemetry=false
      - -master.volumeSizeLimitMB=256
      - -volume.max=0 # as many as the disk has room for
      - -volume.preStopSeconds=0
    environment:
      AWS_ACCESS_KEY_ID: *user
      AWS_SECRET_ACCESS_KEY: *password
    volumes:
      - checkpoints:/data

  bucket: # waits for the server, creates the bucket if it is missing, and exits
    image: *seaweedfs
    network_mode: service:s3
    entrypoint: [sh, -c]
    command:
      - |
        ask() { echo "$$1" | weed shell -master=127.0.0.1:9333 -filer=127.0.0.1:8888; }
        until ask s3.bucket.list | grep -qw checkpoints; do ask "s3.bucket.create -name checkpoints" || sleep 1; done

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
