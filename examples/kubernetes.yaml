# One supervising node in each pod, so that the job outlives ranks and whole pods.
# Put in your image and script, and then, on Kubernetes 1.33 or later:
#
#     kubectl create secret generic train --from-literal=secret="$(openssl rand -hex 32)"
#     kubectl apply -f examples/kubernetes.yaml
#
# docs/launchers.md explains the rest.

apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None # It only gives each pod a name, such as train-0.train.
  publishNotReadyAddresses: true
  selector:
    app: train
  ports:
    - name: control
      port: 29500
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  # Three pods are the fewest that keep a quorum whichever one fails.
  completions: 3
  parallelism: 3
  completionMode: Indexed
  # A lost pod is replaced while the others go on, and its new ranks take the state from them.
  backoffLimitPerIndex: 3
  podReplacementPolicy: Failed # Only once the old one has drained, since they share a name.
  podFailurePolicy:
    rules:
      - action: Ignore # An eviction uses up no retry.
        onPodConditions:
          - type: DisruptionTarget
  # A node exits with 0 only when the whole job has ended well. A late replacement is then stopped.
  successPolicy:
    rules:
      - succeededCount: 1
  template:
    metadata:
      labels:
        app: train
    spec:
      subdomain: train
      restartPolicy: Never
      terminationGracePeriodSeconds: 90 # More than --shutdown, in which the ranks drain.
      topologySpreadConstraints: # Or one machine could take the quorum with it.
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: DoNotSchedule
          labelSelector:
            matchLabels:
              app: train
      containers:
        - name: node
          image: registry.example.com/train:latest
          # No shell in between, so that SIGTERM reaches the node.
          command:
            - actorcomm
            - run
            - --ranks=1 # for each pod, such as its number of GPUs
            - --start-ranks=3 # in all
            - --listen=0.0.0.0:29500
            - --join=train-0.train,train-1.train,train-2.train
            - --ports=29501-29502
            - --shutdown=60
          args: [train.py]
          env:
            - name: ACTORCOMM_SECRET
              valueFrom:
                secretKeyRef:
                  name: train
                  key: secret
          resources:
            requests:
              cpu: "2"
              memory: 4Gi
            # limits:
            #   nvidia.com/gpu: 1
