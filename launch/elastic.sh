#!/usr/bin/env bash
# One node of an elastic job. Run the same line on every node, at the first start and at every restart:
#
#   RDZV_ENDPOINT=node0:29400 NNODES=1:4 NPROC_PER_NODE=8 launch/elastic.sh s3://bucket/run launch/train.py --steps 5000
#
# docs/launch.md lists the variables.
set -euo pipefail

if [ $# -lt 2 ]; then
  echo "usage: RDZV_ENDPOINT=HOST:PORT $0 RUN SCRIPT [ARGS...]" >&2
  exit 2
fi
run=$1
shift

# How long the first nodes wait for more. torchrun's 30 s would be paid again after every lost node.
conf=${RDZV_CONF:-last_call_timeout=10}
# Otherwise torchrun tells by the endpoint's name whether to host the rendezvous, which fails while DNS lags.
case ${NODE_INDEX:-} in
  "") ;;
  0) conf+=,is_host=1 ;;
  *) conf+=,is_host=0 ;;
esac

# exec, so that signals reach it. A lost node costs every other node one restart.
exec dist-ckpt resume "$run" --allow-empty \
  --nnodes "${NNODES:-1:2}" \
  --nproc-per-node "${NPROC_PER_NODE:-1}" \
  --max-restarts "${MAX_RESTARTS:-100}" \
  --rdzv-endpoint "${RDZV_ENDPOINT:?give the HOST:PORT of the node that is least likely to be lost}" \
  --rdzv-id "${RDZV_ID:-dist-ckpt}" \
  --rdzv-conf "$conf" \
  ${LOCAL_ADDR:+--local-addr "$LOCAL_ADDR"} \
  -- "$@"
