# A job of four ranks, which fails if any rank does. Create its secret first:
#   head -c 24 /dev/urandom | base64 | kubectl create secret generic tutti --from-file=secret=/dev/stdin
apiVersion: v1
kind: Service
metadata:
  name: fixed
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: fixed
---
apiVersion: batch/v1
kind: Job
metadata:
  name: fixed
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimit: 0
  template:
    spec:
      subdomain: fixed
      restartPolicy: Never
      containers:
        - name: rank
          image: tutti
          command: [anywhere]
          env:
            - {name: TUTTI_SIZE, value: "4"}
            - {name: TUTTI_RENDEZVOUS, value: "fixed-0.fixed:7000"}
            # The Job's UID keeps its pods apart from those of any other Job, even an earlier one with this name.
            - {name: TUTTI_JOB, valueFrom: {fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/controller-uid']"}}}
            - {name: TUTTI_SECRET, valueFrom: {secretKeyRef: {name: tutti, key: secret}}}
            - {name: TUTTI_METRICS, value: "0.0.0.0:9400"}
          ports:
            - {name: metrics, containerPort: 9400}
