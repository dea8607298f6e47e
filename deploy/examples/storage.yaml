# A volume of the dev driver, and the claim that the pods writer and reader share.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: shared
spec:
  capacity:
    storage: 64Mi
  accessModes: [ReadWriteOnce]
  csi:
    driver: dev.csi.example
    volumeHandle: vol-shared
    fsType: ext4
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: shared
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 64Mi
  volumeName: shared
