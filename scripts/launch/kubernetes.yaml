# Two prep hosts, and trainers on two nodes of eight GPUs. Before `kubectl apply -f`:
#   - push the images of the Dockerfile beside this file, and put their names below;
#   - make a ReadWriteMany claim named vltune, with the data and run.yaml, whose output_dir lies on it too;
#   - vltune-prep keygen --output_dir keys && kubectl create secret generic vltune-keys --from-file=keys
apiVersion: v1
kind: Service
metadata: {name: vltune-prep}
spec:
  clusterIP: None
  selector: {app: vltune-prep}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: vltune-prep}
spec:
  serviceName: vltune-prep
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: vltune-prep}
  template:
    metadata:
      labels: {app: vltune-prep}
    spec:
      containers:
        - name: prep
          image: vltune-prep
          command:
            - vltune-prep
            - serve
            - --config=/shared/run.yaml
            - --index_dir=/shared/index
            - --bind=tcp://0.0.0.0:5555
            - --keys=/keys
          resources:
            limits: {cpu: "32", memory: 64Gi}
          volumeMounts:
            - {name: shared, mountPath: /shared}
            - {name: keys, mountPath: /keys}
      volumes:
        - name: shared
          persistentVolumeClaim: {claimName: vltune}
        - name: keys
          secret:
            secretName: vltune-keys
            defaultMode: 256 # 0400
            items:
              - {key: server.secret, path: server.secret}
              - {key: allowed_clients, path: allowed_clients}
---
apiVersion: v1
kind: Service
metadata: {name: vltune-train}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {job-name: vltune-train}
---
apiVersion: batch/v1
kind: Job
metadata: {name: vltune-train}
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 20 # a new pod resumes from the newest checkpoint
  template:
    spec:
      subdomain: vltune-train
      restartPolicy: Never
      terminationGracePeriodSeconds: 600
      containers:
        - name: train
          image: vltune-train
          env:
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          command:
            - torchrun
            - --no-python
            - --nnodes=2
            - --nproc_per_node=8
            - --node_rank=$(NODE_RANK)
            - --master_addr=vltune-train-0.vltune-train
            - vltune-train
            - --config=/shared/run.yaml
            - --prep=vltune-prep-0.vltune-prep:5555,vltune-prep-1.vltune-prep:5555
            - --keys=/keys
          lifecycle:
            preStop: # saves before torchrun gets its SIGTERM, after which it gives its workers only 30 s
              exec:
                command: [sh, -c, "pkill -USR1 -x vltune-train; while pgrep -x vltune-train; do sleep 1; done"]
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: shared, mountPath: /shared}
            - {name: keys, mountPath: /keys}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shared
          persistentVolumeClaim: {claimName: vltune}
        - name: shm
          emptyDir: {medium: Memory}
        - name: keys
          secret:
            secretName: vltune-keys
            defaultMode: 256 # 0400
            items:
              - {key: client.secret, path: client.secret}
              - {key: server.public, path: server.public}
