# An elastic job: a pod that fails is replaced, and parallelism may be changed while the job runs.
# It needs the secret that fixed.yaml describes, and an etcd at the service "etcd" that is not the cluster's own.
# If all pods die at once, the new pods wait for them, because from another host a death looks like a pause.
# In that case, delete the Job and create it again.
apiVersion: batch/v1
kind: Job
metadata:
  name: elastic
spec:
  parallelism: 4 # Because completions is unset, no pod is replaced once one has succeeded.
  backoffLimit: 1000
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: worker
          image: tutti
          command: [anywhere, -min, "2", -steps, "100000"]
          env:
            - {name: TUTTI_JOB, valueFrom: {fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/controller-uid']"}}}
            - {name: TUTTI_RENDEZVOUS, value: "etcd://etcd:2379/jobs"}
            - {name: TUTTI_SECRET, valueFrom: {secretKeyRef: {name: tutti, key: secret}}}
            - {name: TUTTI_METRICS, value: "0.0.0.0:9400"}
          ports:
            - {name: metrics, containerPort: 9400}
