# A pod, its claim, the claim's volume, and the volume's secret.
apiVersion: v1
kind: Pod
metadata:
  name: db
spec:
  containers:
    - name: main
      image: postgres
      volumeMounts:
        - name: data
          mountPath: /var/lib/postgresql
  volumes:
    - name: data
      persistentVolumeClaim:
        claimName: db-data
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: db-data
spec:
  volumeName: pv-1
---
apiVersion: v1
kind: PersistentVolume
metadata:
  name: pv-1
spec:
  capacity:
    storage: 1Gi
  accessModes: [ReadWriteOnce]
  csi:
    driver: dev.csi.example
    volumeHandle: vol-1
    nodeStageSecretRef:
      name: key
---
apiVersion: v1
kind: Secret
metadata:
  name: key
stringData:
  password: hunter2
