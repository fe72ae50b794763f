# Two nodes of 8 GPUs. Set the image, and make a ReadWriteMany claim called sharded-optim-runs.
# Give the RDMA resource your cluster's name for it, or remove what is marked RDMA to use TCP.
# For another number of nodes, change completions, parallelism and NODES together.
apiVersion: v1
kind: Service
metadata:
  name: sharded-optim
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: sharded-optim
  ports:
    - name: rendezvous
      port: 29400
---
apiVersion: batch/v1
kind: Job
metadata:
  name: sharded-optim
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 6
  # An eviction is not the job's fault, so it does not count against backoffLimit.
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
  template:
    spec:
      subdomain: sharded-optim
      restartPolicy: Never
      terminationGracePeriodSeconds: 300
      automountServiceAccountToken: false
      securityContext:
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
      containers:
        - name: train
          image: sharded-optim:cuda
          # RDMA locks memory, and Kubernetes gives IPC_LOCK only to root. So the container starts
          # as root, and becomes user 1000 with that one capability.
          command:
            - setpriv
            - --reuid=1000
            - --inh-caps=+ipc_lock
            - --ambient-caps=+ipc_lock
            - tini
            - --
          args:
            - torchrun-elastic.sh
            - sharded-optim
            - train
            - --model=HuggingFaceTB/SmolLM2-135M
            - --steps=1000
            - --batch-size=64
            - --output=runs/kubernetes
          env:
            - name: HOME
              value: /home/trainer
            # One rank a GPU, and a failure if torch sees none.
            - name: NPROC
              value: gpu
            - name: NODES
              value: "2"
            - name: RDZV_ENDPOINT
              value: sharded-optim-0.sharded-optim:29400
            - name: NODE_INDEX
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: NODE_ADDR
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            # Seconds for the save after a SIGTERM, within the grace period.
            - name: TORCH_ELASTIC_SHUTDOWN_TIMEOUT
              value: "280"
          resources:
            limits:
              nvidia.com/gpu: 8
              rdma/hca_shared_devices_a: 1 # RDMA
          securityContext:
            allowPrivilegeEscalation: false
            runAsUser: 0 # RDMA
            capabilities:
              drop: [ALL]
              add: [IPC_LOCK, SETUID] # RDMA
          volumeMounts:
            - name: runs
              mountPath: /home/trainer/runs
            # NCCL needs more than a container's 64 MB.
            - name: shared-memory
              mountPath: /dev/shm
      volumes:
        - name: runs
          persistentVolumeClaim:
            claimName: sharded-optim-runs
        - name: shared-memory
          emptyDir:
            medium: Memory
