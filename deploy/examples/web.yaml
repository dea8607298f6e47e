# A StatefulSet whose claim, data-web-0, is provisioned from a StorageClass of the dev driver.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: dev
provisioner: dev.csi.example
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: web
spec:
  selector:
    matchLabels: {app: web}
  template:
    metadata:
      labels: {app: web}
    spec:
      containers:
        - name: app
          image: busybox
          volumeMounts:
            - name: data
              mountPath: /data
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        storageClassName: dev
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 32Mi
