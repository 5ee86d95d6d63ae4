# An elastic job of one or two pods. Set the run's location below, then:
#
#   docker build -f docker/Dockerfile -t dist-ckpt:local .
#   kind load docker-image dist-ckpt:local    # on a real cluster, push it to a registry and set `image` below
#   kubectl create secret generic checkpoint-store \
#     --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=...
#   kubectl apply -f launch/kubernetes.yaml
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None # gives each pod a name, such as train-0.train
  publishNotReadyAddresses: true
  selector:
    app: train
  ports:
    - name: rendezvous
      port: 29400
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 20 # when pod 0 is lost the others fail too, and that counts
  podFailurePolicy:
    rules:
      - action: Ignore # preempted, with the checkpoint committed
        onExitCodes:
          containerName: trainer
          operator: In
          values: [75]
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
  template:
    metadata:
      labels:
        app: train
    spec:
      subdomain: train
      restartPolicy: Never
      terminationGracePeriodSeconds: 120
      containers:
        - name: trainer
          image: dist-ckpt:local
          imagePullPolicy: IfNotPresent
          command: [launch/elastic.sh]
          args: [s3://bucket/gpt, launch/train.py, --steps=100000, --save-every=500]
          env:
            - name: NNODES
              value: "1:2"
            - name: NPROC_PER_NODE
              value: "1"
            - name: RDZV_ENDPOINT
              value: train-0.train:29400
            - name: RDZV_ID # new for each Job, so that an earlier Job's end is never taken for this one's
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/controller-uid']
            - name: NODE_INDEX
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: LOCAL_ADDR
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            - name: TORCH_ELASTIC_SHUTDOWN_TIMEOUT # for the last save; below the grace period
              value: "110"
          envFrom:
            - secretRef:
                name: checkpoint-store
          resources:
            limits:
              nvidia.com/gpu: 1
          volumeMounts:
            - name: shared-memory # DataLoader workers and NCCL need more than the default 64 MB
              mountPath: /dev/shm
      volumes:
        - name: shared-memory
          emptyDir:
            medium: Memory
